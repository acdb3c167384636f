"""Who computes. A back end is a module with the functions of `Backend`, and knows no other back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..cache import KVCache
from ..facts import either
from ..formats import Format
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


@dataclass(frozen=True)
class Serves:
    """All that a back end implements, by name. Whatever it does not list is declined for it."""

    formats: tuple[str, ...]
    layouts: tuple[str, ...]  # their kinds
    queries: tuple[torch.dtype, ...]
    options: tuple[str, ...]  # see Spec.options
    largest_scale: dict[str, float] = field(default_factory=dict)  # by format, where a larger one gives NaN

    def lacks_format(self, format: Format) -> str | None:
        return None if format.name in self.formats else f"it does not implement format {format.name!r}"

    def lacks(self, spec: Spec) -> str | None:
        missing = sorted(spec.options.difference(self.options))
        missing += [] if spec.layout.kind in self.layouts else [f"layout {spec.layout.kind!r}"]
        missing += [] if spec.q.dtype in self.queries else [f"a q of {spec.q.dtype}"]
        reason = f"it does not implement {either(missing)}" if missing else None
        return self.lacks_format(spec.pool.format) or reason


class Backend(Protocol):
    """Arguments reach a back end checked and within `SERVES`, and no call is empty."""

    SERVES: Serves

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
