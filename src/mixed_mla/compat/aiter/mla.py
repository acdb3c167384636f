"""`aiter.mla`, and the metadata calls of its persistent mode."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...api import decode
from ...cache import KVCache
from ...formats import WIDTH
from ...layouts import PageList
from ...spec import FP8_QUERIES
from .._checks import expect_axes, refuse

__all__ = ["mla_decode_fwd"]

_planned = WeakTensorKeyDictionary()  # a metadata buffer -> the is_causal that it was filled for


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
    """The shape and dtype of each of the six buffers. They have aiter's axes, and are tiny."""
    refuse(is_sparse=is_sparse)
    shapes = (2,), (1, 8), (2,), (1, 2), (1,)
    return ((2,), torch.uint64), *((shape, torch.int32) for shape in shapes)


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
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
    is_cp_round_robin: bool = False,
) -> None:
    """Writes nothing: `mla_decode_fwd` reads the lengths that it is given."""
    refuse(num_heads_k=num_heads_k != 1, topk=topk != -1, is_cp_round_robin=is_cp_round_robin)
    _planned[work_metadata_ptrs] = bool(is_causal)


def _cache(kv_buffer: Tensor, page_size: int, kv_scale: Tensor | None) -> KVCache:
    expect_axes("kv_buffer", kv_buffer, "pages", "page_size", "1", "width")
    if kv_buffer.shape[1:3] != (page_size, 1):
        raise ValueError(
            f"kv_buffer has shape {tuple(kv_buffer.shape)}; expected [pages, {page_size}, 1, width], "
            f"since page_size is {page_size}."
        )
    if (kv_buffer.dtype in FP8_QUERIES) != (kv_scale is not None):
        raise ValueError(
            f"kv_buffer has dtype {kv_buffer.dtype}: kv_scale goes with an fp8 one, always and only."
        )
    if kv_buffer.dtype != torch.uint8:
        return KVCache(kv_buffer[:, :, 0], scales=kv_scale)
    refuse(page_size=page_size != 1)  # aiter's larger pages of 656-byte tokens are planar, unlike fp8_block
    return KVCache(kv_buffer[:, :, 0], "fp8_block")


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Fills `o`. Returns it as the one split's partials, and the LSE if that is asked for.

    `kv_indptr` counts pages. A request's last page has `kv_last_page_lens` tokens, or a whole page if less.
    """
    refuse(
        nhead_kv=nhead_kv != 1,
        logit_cap=logit_cap > 0,
        return_logits=return_logits,
        g_kv_indptr=g_kv_indptr is not None,
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
    )
    if work_meta_data is not None and max_seqlen_q > 1 and _planned.get(work_meta_data, causal) != causal:
        raise ValueError(f"causal is {causal}, but work_meta_data was made with is_causal={not causal}.")
    cache = _cache(kv_buffer, page_size, kv_scale)
    layout = PageList(
        kv_indptr, kv_indices, None if page_size == 1 else kv_last_page_lens.clamp(max=page_size)
    )
    scale = WIDTH**-0.5 if sm_scale is None else sm_scale
    result = decode(
        q, cache, layout,
        softmax_scale=scale, causal=causal, out=o, return_lse=return_lse, q_indptr=qo_indptr, q_scale=q_scale,
    )  # fmt: skip
    return o[:, None], result[1] if return_lse else None
