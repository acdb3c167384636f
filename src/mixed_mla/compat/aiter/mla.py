"""`aiter.mla`."""

from torch import Tensor

from ... import KVCache, PageList, decode
from ...data.facts import either
from ...formats import ALL_WIDTHS, Widths
from .._checks import BLOCK_TOKEN, BYTES, FP8, HALVES, block_format, expect, fp8_scale, refuse
from . import _plans, dtypes

__all__ = ["mla_decode_fwd"]


def _widths(q: Tensor, o: Tensor, packed: bool) -> Widths:
    """As in aiter, `o` says how many of a token's values are latent."""
    width = expect("q", q, ("queries", "heads", "width")).shape[2]
    latent = expect("o", o, (*q.shape[:2], "latent")).shape[2]
    held = [Widths()] if packed else ALL_WIDTHS
    if (widths := Widths(latent, width - latent)) not in held:
        raise ValueError(
            f"q has {width} values a head, and o has {latent}; expected latent + rotary values of "
            f"{either([f'{x.latent} + {x.rotary}' for x in held])} in q, and the latent ones in o."
        )
    return widths


def _cache(kv_buffer: Tensor, page_size: int, kv_scale: Tensor | None, widths: Widths) -> KVCache:
    packed = kv_buffer.dtype in BYTES
    if packed and page_size != 1:
        raise NotImplementedError(
            f"kv_buffer holds bytes, with a page_size of {page_size}. aiter's pages of bytes are planar (all "
            "values, all scales, all rotary parts), and no mixed-mla kernel reads that order. "
            "Use a 16-bit cache, or an fp8 one with one scale."
        )
    shape = "pages", "page_size", 1, BLOCK_TOKEN if packed else widths.total
    expect("kv_buffer", kv_buffer, shape, HALVES + FP8 + BYTES)
    if kv_buffer.shape[1] != page_size:
        raise ValueError(f"page_size is {page_size}, but kv_buffer has pages of {kv_buffer.shape[1]}.")
    scale = fp8_scale("kv_scale", kv_scale, "kv_buffer", kv_buffer)
    format = block_format(kv_buffer, dtypes.fp8) if packed else None
    return KVCache(kv_buffer[:, :, 0], format, scales=scale, latent=widths.latent)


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
    As in aiter, `q_scale` and `kv_scale` are read only for a tensor in fp8.
    """
    refuse(
        nhead_kv=nhead_kv != 1,
        logit_cap=logit_cap > 0,
        return_logits=return_logits,
        g_kv_indptr=g_kv_indptr is not None,
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
    )
    if work_meta_data is not None:
        _plans.check(work_meta_data, causal, max_seqlen_q)
    widths = _widths(q, o, kv_buffer.dtype in BYTES)
    q_scale = fp8_scale("q_scale", q_scale, "q", q)
    cache = _cache(kv_buffer, page_size, kv_scale, widths)
    layout = PageList(
        kv_indptr, kv_indices, None if page_size == 1 else kv_last_page_lens.clamp(max=page_size)
    )
    scale = widths.total**-0.5 if sm_scale is None else sm_scale
    result = decode(
        q, cache, layout,
        softmax_scale=scale, causal=causal, out=o, return_lse=return_lse, q_indptr=qo_indptr, q_scale=q_scale,
    )  # fmt: skip
    return o[:, None], result[1] if return_lse else None
