"""The eager bodies of the public functions. `ops` wraps the same ones for torch.compile."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.contract import Call, Transfer
from ..cache import KVCache, Pool, addressable, pool_of
from ..data.facts import INDEX_DTYPES, MAX_COUNT, Facts, overlap
from ..data.torch_private import current_device
from . import dispatch
from .checks import FLOATS, LARGEST_SCALE, check_width, checked_scale
from .signature import signature_of


def _on(gpu: int | None) -> AbstractContextManager[object]:
    return nullcontext() if gpu is None or gpu == current_device() else torch.cuda.device(gpu)


def decode(call: Call) -> None:
    """Leaves the results in `call.out` and `call.lse`."""
    if not -LARGEST_SCALE < call.softmax_scale < LARGEST_SCALE:
        checked_scale(call.softmax_scale)
    launch, new_out, new_lse, gpu, extents = dispatch.prepare(signature_of(call))
    if gpu is not None and gpu != current_device():
        with torch.cuda.device(gpu):
            return decode(call)
    if (out := call.out) is None:
        call.out = new_out()
    elif overlap((out, call.q, call.q_rope, *call.cache.tensors), extents):
        decode(staged := replace(call, out=(copy := out.clone())))
        out.copy_(copy)
        call.lse = staged.lse
        return None
    if call.return_lse:
        call.lse = new_lse()
    return launch(call)


def _check_slots(slots: Tensor, pool: Pool) -> Facts:
    facts = Facts.of("slots", slots)
    facts.expect_dtype(INDEX_DTYPES)
    facts.expect_beside(addressable(pool).data._replace(name="cache"))
    facts.expect_at_most(slots.numel(), "entries")
    return facts


def _check_append(pool: Pool, kv: Tensor, kv_rope: Tensor | None, slots: Tensor | None) -> None:
    facts = Facts.of("kv", kv)
    check_width(facts, None if kv_rope is None else Facts.of("kv's rotary part", kv_rope), pool.widths)
    facts.expect_dtype(FLOATS)
    facts.expect_beside(pool.data._replace(name="cache"))
    for written in pool.token_tensors:
        written.expect_writable()
    if slots is not None and _check_slots(slots, pool).shape != facts.shape[:-1]:
        raise Facts.of("slots", slots).wrong_shape(f"{facts.shape[:-1]}, one for each token of kv")


def _in_pages(cache: KVCache) -> KVCache:
    """The same cache with 2 or 3 axes, to be read whole or newly filled."""
    data, scales, rope = cache.tensors
    if data.ndim in (2, 3):
        return cache
    if scales is not None and cache._pool.format.scales_apart:
        scales = scales.reshape(-1, scales.shape[-1])
    rope = None if rope is None else rope.reshape(-1, rope.shape[-1])
    return KVCache(data.reshape(-1, data.shape[-1]), cache.format, scales=scales, rope=rope)


def _rows(values: Tensor, cache: KVCache) -> Tensor:
    """`[tokens, width]`, which writing to the cache leaves as it is."""
    if values.ndim != 2:
        values = values.reshape(-1, values.shape[-1])
    tokens, width = values.shape
    extent = ((tokens - 1) * values.stride(0) + width) * values.itemsize
    return values.clone() if overlap((values, *cache.tensors), (extent, *cache._pool.extents)) else values


def append(
    cache: KVCache, kv: Tensor, kv_rope: Tensor | None, slots: Tensor | None, backend: str | None
) -> None:
    """Without `slots`, `cache` is fresh and gets a token in every slot."""
    pool, shape = pool_of(cache), tuple(kv.shape)
    leading = shape[:-1]
    # A call of a form that has passed, whose leading axes agree, would pass too.
    form: tuple[object, ...] = pool, backend, shape[-1:], kv.stride()[-1:], kv.dtype, kv.device
    agree = isinstance(slots, Tensor) and slots.shape == leading and 0 < slots.numel() <= MAX_COUNT
    if agree and slots is not None:
        form += slots.dtype, slots.device
    if kv_rope is not None:
        shape = tuple(kv_rope.shape)
        form += shape[-1:], kv_rope.stride()[-1:], kv_rope.dtype, kv_rope.device
        agree = agree and shape[:-1] == leading
    if not agree or (kept := dispatch.find_kept(form)) is None:
        _check_append(pool, kv, kv_rope, slots)
        cache = _in_pages(cache)
        chosen = dispatch.choose(kv.device, cache._pool, backend)
        if not kv.numel():
            return
        kept = chosen.build_append(cache._pool, kv.dtype), dispatch.gpu_of(kv.device)
        if agree:
            dispatch.keep(form, kept)
    write: Transfer = kept[0]
    if slots is not None and len(leading) != 1:
        slots = slots.reshape(-1)
    with _on(kept[1]):
        write(cache, _rows(kv, cache), None if kv_rope is None else _rows(kv_rope, cache), slots)


def dequantize(cache: KVCache, slots: Tensor | None, dtype: torch.dtype, backend: str | None) -> Tensor:
    pool = pool_of(cache)
    device, width = pool.data.device, pool.widths.total
    leading = pool.data.shape[:-1] if slots is None else _check_slots(slots, pool).shape
    cache = _in_pages(cache)
    chosen = dispatch.choose(device, cache._pool, backend)
    out = torch.empty((*leading, width), dtype=dtype, device=device)
    if out.numel():
        form = cache._pool, chosen, dtype
        read = dispatch.find_kept(form) or dispatch.keep(form, chosen.build_gather(cache._pool, dtype))
        with _on(dispatch.gpu_of(device)):
            read(cache, out.view(-1, width), None, None if slots is None else slots.reshape(-1))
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
    chosen = dispatch.choose(outs.device, None, backend)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    if rows:
        outs, lses = outs.contiguous().view(parts, rows, width), lses.contiguous().view(parts, rows)
        with _on(dispatch.gpu_of(outs.device)):
            chosen.merge(outs, lses, out.view(rows, width), lse.view(rows))
    return out, lse
