"""FlashMLA's schedule, in each form that callers expect. Ours holds nothing, and serves any lengths."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._checks import expect

SCHEDULE = (2, 8)  # parts by integers. One part would ask for batch invariance: see `unsplit`.


@dataclass(eq=False)
class FlashMLASchedMeta:
    """Our kernels divide the work at each call, so they never fill it."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


class _Schedule(Tensor, FlashMLASchedMeta):
    """Some releases answer a call with a tensor, and others answer the same call with a FlashMLASchedMeta."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # so that results are plain tensors


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """vLLM's call. The tensors have the original's axes."""
    batch = len(expect("cache_seqlens", cache_seqlens, ("batch",)))
    zeros = partial(cache_seqlens.new_zeros, dtype=torch.int32)
    return zeros(SCHEDULE), zeros(batch + 1)


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """SGLang's call."""
    return get_mla_metadata_dense_fp8(seqlens_k, num_q_tokens_per_head_k, h_k)


def get_mla_metadata(
    cache_seqlens: Tensor | None = None, *args: Any, **kwargs: Any
) -> tuple[FlashMLASchedMeta, Tensor | None]:
    """`(FlashMLASchedMeta(), None)`. Given lengths, both results are tensors, as in the earlier releases."""
    if not isinstance(cache_seqlens, Tensor):
        return FlashMLASchedMeta(), None
    schedule, num_splits = get_mla_metadata_dense_fp8(cache_seqlens, 1, 1)
    return schedule.as_subclass(_Schedule), num_splits


def unsplit(metadata: object, num_splits: Tensor | None) -> bool:
    """Checks a decode call's metadata, ours or the original's, and says whether it has only one part.

    Such a schedule splits no request, and writing one is how vLLM asks for batch invariance.
    """
    if not hasattr(metadata, "tile_scheduler_metadata") and not (
        isinstance(metadata, Tensor) and isinstance(num_splits, Tensor)
    ):
        raise TypeError(
            f"tile_scheduler_metadata is a {type(metadata).__name__}; expected a FlashMLASchedMeta, or a "
            "tensor with num_splits beside it. Both come from get_mla_metadata."
        )
    if not isinstance(metadata, Tensor) and num_splits is not None:
        raise ValueError("num_splits goes with metadata in a tensor; expected None with a FlashMLASchedMeta.")
    held = getattr(metadata, "tile_scheduler_metadata", None)
    schedule = metadata if held is None else held
    return isinstance(schedule, Tensor) and schedule.shape[:1] == (1,)
