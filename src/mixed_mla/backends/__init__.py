"""Who computes. A back end is a module with the functions of `Backend`, and knows no other back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..cache import KVCache
from ..layouts import Layout
from ..spec import Spec

# (q, q_rope, q_indptr, q_scale, cache, layout, softmax_scale, out, lse): fills the last two.
# Their device is the current one.
Launch = Callable[
    [Tensor, Tensor | None, Tensor | None, Tensor | None, KVCache, Layout, float, Tensor, Tensor | None], None
]


@dataclass(frozen=True)
class Launcher:
    launch: Launch
    scratch_bytes: int  # device memory that a call takes beside its results


class Backend(Protocol):
    """Arguments reach a back end checked, and no call is empty."""

    def unavailable(self, device: torch.device) -> str | None:
        """Why nothing can run on this device, or None."""

    def declines(self, spec: Spec) -> str | None:
        """Why this call cannot run on a device that is served, or None."""

    def summary(self, spec: Spec) -> str:
        """The configuration that `build` would choose. Compiles nothing."""

    def build(self, spec: Spec) -> Launcher: ...

    def warm_up(self, spec: Spec) -> None:
        """Compile all that calls like this one need, at any batch size, with `append` and `gather`."""

    def append(self, cache: KVCache, latent: Tensor, rotary: Tensor, slots: Tensor | None) -> None:
        """Encode `[tokens, 512]` and `[tokens, 64]` into `slots`, or with None into every slot in order."""

    def gather(self, cache: KVCache, slots: Tensor | None, out: Tensor) -> None:
        """Decode `slots`, or with None every slot, into the contiguous `[tokens, 576]`."""

    def merge(self, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
        """`[parts, rows, width]` and `[parts, rows]` into `[rows, width]` and `[rows]`; all contiguous."""


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def cache_addresses(cache: KVCache) -> tuple[int, int, int]:
    """Of the first token's latent part, its rotary part wherever that lives, and the scales."""
    data, scales, rope = cache._tensors
    rotary = (data if rope is None else rope).data_ptr() + cache._pool.rotary_offset
    return data.data_ptr(), rotary, address(scales)
