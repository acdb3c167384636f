"""The metadata calls of aiter's persistent mode."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ..._checks import refuse
from .. import _plans

__all__ = ["get_mla_metadata_info_v1", "get_mla_metadata_v1"]

COMMON = 20  # arguments, up to intra_batch_mode, that come in the same order in each release
EARLIER_ORDER = ("dtype_q", "dtype_kv", "is_cp_round_robin")  # of those that follow


def _in_present_order(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's positional arguments, less those that are in the earlier order; and those by name."""
    tail = args[COMMON:]
    if 0 < len(tail) <= len(EARLIER_ORDER) and isinstance(tail[0], torch.dtype | None):
        return args[:COMMON], dict(zip(EARLIER_ORDER, tail, strict=False))
    return args, {}


def _in_either_order(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        args, named = _in_present_order(args)
        function(*args, **named, **kwargs)

    return call


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """The shape and dtype of each of the six buffers. They have aiter's axes, and are tiny for any call."""
    shapes = (2,), (1, 8), (2,), (1, 2), (1,)
    return ((2,), torch.uint64), *((shape, torch.int32) for shape in shapes)


@_in_either_order
def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Writes nothing: `mla_decode_fwd` reads the lengths that it is given. The dtypes pick a schedule."""
    unsupported = _plans.unsupported(num_heads_k, topk, is_cp_round_robin, mla_version)
    refuse(**unsupported)
    _plans.note(work_metadata_ptrs, is_causal, unsupported)


def _watched(original: Callable[..., Any]) -> Callable[..., Any]:
    """aiter's own call, whose buffers its other kernels need, with a note of what it was asked for."""
    parameters = signature(get_mla_metadata_v1).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        args, named = _in_present_order(args)
        given = defaults | dict(zip(parameters, args, strict=False)) | named | kwargs
        if isinstance(buffer := given["work_metadata_ptrs"], Tensor):
            unsupported = _plans.unsupported(
                given["num_heads_k"], given["topk"], given["is_cp_round_robin"], given["mla_version"]
            )
            # An argument of a later release might change the result too.
            unsupported |= {name: kwargs[name] is not None for name in kwargs.keys() - parameters}
            unsupported[f"the arguments after number {len(parameters)}"] = len(args) > len(parameters)
            _plans.note(buffer, given["is_causal"], unsupported)
        return result

    return call
