"""`flash_mla.flash_mla_interface`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import KVCache, Paged, decode
from ...formats import LATENT, WIDTH
from .._checks import FP8, HALVES, expect, expect_choice, fp8_scale, refuse
from ._metadata import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
    unsplit,
)
from ._sparse import picked

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

Attend = Callable[..., Any]  # `decode`, with the options that all its calls share
MAIN = "k_cache", "indices", "topk_length"
EXTRA = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"


def _dense(
    attend: Attend,
    q: Tensor,
    k_cache: Tensor,
    descale_k: Tensor | None,
    layout: Paged,
    sinks: Tensor | None,
    out: Tensor,
) -> Tensor:
    """Each KV head serves a run of adjacent query heads. Returns the LSE."""
    expect("k_cache", k_cache, ("pages", "page_size", "kv_heads", q.shape[3]), HALVES + FP8)
    scale = fp8_scale("descale_k", descale_k, "k_cache", k_cache)
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads; expected a multiple of k_cache's {kv_heads}.")
    each = [None] * kv_heads if sinks is None else sinks.chunk(kv_heads)
    parts = zip(q.chunk(kv_heads, 2), k_cache.unbind(2), each, out.chunk(kv_heads, 2), strict=True)
    lses = [
        attend(part, KVCache(data, scales=scale), layout, sinks=own, out=into)[1]
        for part, data, own, into in parts
    ]
    return lses[0] if kv_heads == 1 else torch.cat(lses, 2)


def _as_flash_mla(lse: Tensor) -> Tensor:
    """`[batch, heads, q_len]` with +inf for an empty row, in one launch."""
    lse = lse.transpose(1, 2)
    return torch.nan_to_num(lse, torch.nan, torch.inf, torch.inf, out=lse.new_empty(lse.shape))


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `[batch, q_len, heads, 512]`, and an LSE of `[batch, heads, q_len]`: +inf for an empty row.

    `use_legacy` picks among the original's kernels, which agree on all that is served here.
    """
    invariant = unsplit(tile_scheduler_metadata, num_splits) or enable_batch_invariant
    expect("q", q, ("batch", "q_len", "heads", "width"), HALVES + FP8)
    if (width := q.shape[3]) not in (WIDTH, LATENT):
        raise ValueError(f"q has shape {tuple(q.shape)}; expected a last axis of {WIDTH} or {LATENT}.")
    expect("k_cache", k_cache, ("pages", "page_size", "kv_heads", "width"))
    refuse(head_dim_v=head_dim_v != LATENT)
    if isinstance(is_fp8_kvcache, Tensor):
        raise TypeError("is_fp8_kvcache is a tensor; expected a bool. Pass descale_q and descale_k by name.")
    if is_fp8_kvcache and k_cache.dtype in HALVES:
        raise ValueError(f"is_fp8_kvcache is set, but k_cache has dtype {k_cache.dtype}.")
    if descale_q is not None and q.dtype not in FP8:
        raise ValueError(f"descale_q goes with an fp8 q, but q has dtype {q.dtype}.")
    if descale_k is not None and (k_cache.dtype not in FP8 or indices is not None):
        raise ValueError("descale_k goes with a k_cache of an fp8 dtype, without indices.")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache go together.")
    refuse(extra_topk_length=extra_k_cache is None and extra_topk_length is not None)
    if attn_sink is not None:
        attn_sink = (
            expect("attn_sink", attn_sink, (q.shape[2],), device=q.device).detach().float().contiguous()
        )
    shape, dtype = (*q.shape[:-1], LATENT), q.dtype if q.dtype in HALVES else torch.bfloat16
    out = q.new_empty(shape, dtype=dtype) if out is None else expect("out", out, shape, [dtype], q.device)
    attend: Attend = partial(
        decode,
        softmax_scale=width**-0.5 if softmax_scale is None else softmax_scale,
        causal=causal,
        return_lse=True,
        q_scale=fp8_scale("descale_q", descale_q, "q", q),
        lse_without_sinks=True,
        batch_invariant=invariant,
    )

    if indices is None:
        refuse(extra_k_cache=extra_k_cache is not None, topk_length=topk_length is not None)
        refuse(kv_format=kv_format is not None)
        if block_table is None or cache_seqlens is None:
            raise ValueError("Without indices, block_table and cache_seqlens are both needed.")
        lse = _dense(attend, q, k_cache, descale_k, Paged(block_table, cache_seqlens), attn_sink, out)
    else:
        refuse(causal=causal)
        expect_choice("With indices, is_fp8_kvcache", is_fp8_kvcache, True, None)
        main, extra = picked(MAIN, k_cache, indices, topk_length, q, kv_format), None
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = picked(EXTRA, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, q, kv_format)
        _, lse = attend(q, *main, sinks=attn_sink, extra=extra, out=out)
    return out, _as_flash_mla(lse)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's call for a dense fp8 cache."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits,
        softmax_scale, causal, is_fp8_kvcache=True, descale_q=descale_q, descale_k=descale_k,
    )  # fmt: skip
