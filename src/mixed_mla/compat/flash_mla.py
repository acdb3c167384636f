"""DeepSeek's FlashMLA: dense and sparse decode."""

from typing import Any

import torch
from torch import Tensor

from ..api import decode, merge
from ..cache import KVCache
from ..facts import Facts
from ..formats import LATENT, WIDTH
from ..layouts import Paged, Sparse
from ._checks import expect_axes, refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Empty. Our kernels divide the work at each call, so one of these serves any lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Like the original, it needs none of its arguments."""
    return FlashMLASchedMeta(), None


def _dense(q: Tensor, k_cache: Tensor, layout: Paged, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Each KV head serves a run of adjacent query heads."""
    Facts.of("k_cache", k_cache).expect_dtype([torch.bfloat16, torch.float16], " without indices")
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads; expected a multiple of k_cache's {kv_heads}.")
    out = q.new_empty(*q.shape[:-1], LATENT)
    lses = [
        decode(part, KVCache(data), layout, softmax_scale=scale, causal=causal, out=into, return_lse=True)[1]
        for part, data, into in zip(
            q.chunk(kv_heads, 2), k_cache.unbind(2), out.chunk(kv_heads, 2), strict=True
        )
    ]
    return out, lses[0] if kv_heads == 1 else torch.cat(lses, 2)


def _sparse(
    q: Tensor, name: str, k_cache: Tensor, indices: Tensor, lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """An index past the cache is no token, like -1."""
    if k_cache.ndim != 4 or k_cache.shape[2:] != (1, 656):
        raise Facts.of(name, k_cache).wrong_shape("[pages, page_size, 1, 656]")
    layout = Sparse(indices.where(indices < k_cache.shape[0] * k_cache.shape[1], -1), lengths)
    return decode(q, KVCache(k_cache[:, :, 0], "fp8_block"), layout, softmax_scale=scale, return_lse=True)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `[batch, q_len, heads, 512]`, and an LSE of `[batch, heads, q_len]`: +inf for an empty row."""
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise TypeError("tile_scheduler_metadata must come from this module's get_mla_metadata.")
    expect_axes("q", q, "batch", "q_len", "heads", "576")
    expect_axes("k_cache", k_cache, "pages", "page_size", "kv_heads", "width")
    refuse(head_dim_v=head_dim_v != LATENT, num_splits=num_splits is not None)
    if is_fp8_kvcache != (indices is not None):
        raise ValueError("is_fp8_kvcache and indices go together: the 656-byte cache is the sparse one.")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache go together.")
    refuse(extra_topk_length=extra_k_cache is None and extra_topk_length is not None)
    if attn_sink is not None and attn_sink.shape != q.shape[2:3]:
        raise Facts.of("attn_sink", attn_sink).wrong_shape(f"({q.shape[2]},), one for each head")
    scale = WIDTH**-0.5 if softmax_scale is None else softmax_scale

    if indices is None:
        refuse(extra_k_cache=extra_k_cache is not None, topk_length=topk_length is not None)
        if block_table is None or cache_seqlens is None:
            raise ValueError("Without indices, block_table and cache_seqlens are both needed.")
        out, lse = _dense(q, k_cache, Paged(block_table, cache_seqlens), scale, causal)
    else:
        refuse(causal=causal)
        out, lse = _sparse(q, "k_cache", k_cache, indices, topk_length, scale)
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra = _sparse(
                q, "extra_k_cache", extra_k_cache, extra_indices_in_kvcache, extra_topk_length, scale
            )
            out, lse = merge([out, extra[0]], [lse, extra[1]])
    if attn_sink is not None:  # it takes a share of the weight, and leaves the LSE alone
        out *= (lse - attn_sink).sigmoid().masked_fill_(lse.isneginf(), 0)[..., None]
    return out, lse.nan_to_num_(torch.nan, torch.inf, torch.inf).transpose(1, 2).contiguous()
