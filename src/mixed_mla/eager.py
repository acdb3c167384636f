"""The eager bodies of the public functions. `ops` wraps the same ones for torch.compile."""

import math
from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .cache import KVCache, addressable, pool_of
from .facts import INDEX_DTYPES, Facts, overlap
from .formats import LATENT, ROTARY, WIDTH
from .layouts import Layout
from .spec import LARGEST_SCALE, check_width, checked_scale

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def decode(
    q: Tensor,
    q_rope: Tensor | None,
    q_indptr: Tensor | None,
    q_scale: Tensor | None,
    cache: KVCache,
    layout: Layout,
    softmax_scale: float,
    causal: bool,
    batch_invariant: bool,
    backend: str | None,
    out: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    signature = dispatch.signature(q, q_rope, q_indptr, q_scale, cache, layout, out)
    if not -LARGEST_SCALE < softmax_scale < LARGEST_SCALE:
        checked_scale(softmax_scale)
    prepared = dispatch.prepare(signature, causal, return_lse, batch_invariant, backend)
    launch, new_out, new_lse, gpu, extents = prepared
    if gpu is not None and gpu != torch._C._cuda_getDevice():
        with torch.cuda.device(gpu):
            return decode(
                q, q_rope, q_indptr, q_scale, cache, layout,
                softmax_scale, causal, batch_invariant, backend, out, return_lse,
            )  # fmt: skip
    if out is None:
        out = new_out()
    elif overlap((out, q, q_rope, *cache._tensors), extents):
        staged, lse = decode(
            q, q_rope, q_indptr, q_scale, cache, layout,
            softmax_scale, causal, batch_invariant, backend, out.clone(), return_lse,
        )  # fmt: skip
        return out.copy_(staged), lse
    lse = new_lse() if return_lse else None
    launch(q, q_rope, q_indptr, q_scale, cache, layout, softmax_scale, out, lse)
    return out, lse


def _check_slots(slots: Tensor, cache: KVCache) -> Facts:
    facts = Facts.of("slots", slots)
    facts.expect_dtype(INDEX_DTYPES)
    facts.expect_beside(addressable(pool_of(cache)).data._replace(name="cache"))
    facts.expect_at_most(slots.numel(), "entries")
    return facts


def _in_pages(cache: KVCache) -> KVCache:
    """The same cache with 2 or 3 axes, to be read whole or newly filled."""
    data, scales, rope = cache._tensors
    if data.ndim in (2, 3):
        return cache
    if scales is not None and cache._pool.format.scaling == "block":
        scales = scales.reshape(-1, scales.shape[-1])
    rope = None if rope is None else rope.reshape(-1, rope.shape[-1])
    return KVCache(data.reshape(-1, data.shape[-1]), cache.format, scales=scales, rope=rope)


def _apart(tensor: Any, cache: KVCache) -> Any:
    """A tensor that writing to the cache leaves as it is."""
    if tensor is None:
        return None
    extents = (Facts.of("kv", tensor).extent, *cache._pool.extents)
    return tensor.clone() if overlap((tensor, *cache._tensors), extents) else tensor


def append(
    cache: KVCache, kv: Tensor, kv_rope: Tensor | None, slots: Tensor | None, backend: str | None
) -> None:
    """Without `slots`, `cache` is fresh and gets a token in every slot."""
    pool, facts = pool_of(cache), Facts.of("kv", kv)
    check_width(facts, None if kv_rope is None else Facts.of("kv's rotary part", kv_rope))
    facts.expect_dtype(FLOATS)
    facts.expect_beside(pool.data._replace(name="cache"))
    for written in pool.token_tensors:
        written.expect_writable()
    if slots is not None:
        if _check_slots(slots, cache).shape != facts.shape[:-1]:
            raise Facts.of("slots", slots).wrong_shape(f"{facts.shape[:-1]}, one for each token of kv")
        slots = slots.reshape(-1)
    chosen = dispatch.for_format(kv.device, pool.format, backend)
    if kv.numel():
        kv, kv_rope, slots = (_apart(x, cache) for x in (kv, kv_rope, slots))
        latent, rotary = (kv[..., :LATENT], kv[..., LATENT:]) if kv_rope is None else (kv, kv_rope)
        chosen.append(_in_pages(cache), latent.reshape(-1, LATENT), rotary.reshape(-1, ROTARY), slots)


def dequantize(cache: KVCache, slots: Tensor | None, dtype: torch.dtype, backend: str | None) -> Tensor:
    data = pool_of(cache).data
    leading = data.shape[:-1] if slots is None else _check_slots(slots, cache).shape
    chosen = dispatch.for_format(data.device, cache._pool.format, backend)
    out = torch.empty((*leading, WIDTH), dtype=dtype, device=data.device)
    if out.numel():
        chosen.gather(_in_pages(cache), None if slots is None else slots.reshape(-1), out.view(-1, WIDTH))
    return out


def merge(outs: Tensor, lses: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    values, weights = Facts.of("outs", outs), Facts.of("lses", lses)
    values.expect_dtype(FLOATS)
    weights.expect_dtype([torch.float32])
    weights.expect_beside(values)
    if values.ndim < 2 or values.shape[0] == 0 or values.shape[-1] == 0:
        raise values.wrong_shape("[parts, ..., width], with a part or more")
    if weights.shape != values.shape[:-1]:
        raise weights.wrong_shape(f"{values.shape[:-1]}, that of outs less its last axis")
    parts, rows, width = len(outs), math.prod(outs.shape[1:-1]), outs.shape[-1]
    values.expect_at_most(rows, "rows")
    chosen = dispatch.for_format(outs.device, None, backend)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    if rows:
        outs, lses = outs.contiguous().view(parts, rows, width), lses.contiguous().view(parts, rows)
        chosen.merge(outs, lses, out.view(rows, width), lse.view(rows))
    return out, lse
