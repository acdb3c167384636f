"""The eager bodies of the public functions. `ops` wraps the same ones for torch.compile."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.contract import Call
from ..cache import KVCache, pool_of
from ..data.facts import MAX_COUNT, Facts, overlap
from ..data.torch_private import current_device
from . import dispatch
from .checks import FLOATS, LARGEST_SCALE, Tokens, check_append, check_slots, checked_scale, in_argument
from .signature import signature_of


def _on(gpu: int | None, launch: Callable[..., None], *arguments: object) -> None:
    if gpu is None or gpu == current_device():
        return launch(*arguments)
    with torch.cuda.device(gpu):
        return launch(*arguments)


def decode(call: Call, new: Tokens | None = None, attend: bool = True) -> None:
    """Leaves the results in `call.out` and `call.lse`. Without `attend` it only checks, and appends `new`."""
    if not -LARGEST_SCALE < call.softmax_scale < LARGEST_SCALE:
        checked_scale(call.softmax_scale)
    prepared = dispatch.bound.get(signature := signature_of(call))
    if prepared is None or prepared[0] != call.layout._addressing.batch:
        prepared = dispatch.prepare(call, signature)
    batch, launch, new_out, new_lse, gpu, extents = prepared
    if (extra := call.extra) and (given := extra[1]._addressing.batch) != batch:
        raise ValueError(f"layout has a batch of {batch} requests, but extra's has {given}.")
    if gpu is not None and gpu != current_device():
        with torch.cuda.device(gpu):
            decode(call, new, attend)
        return
    if (out := call.out) is None:
        call.out = new_out()
    elif overlap(
        (out, call.q, call.q_rope, *call.cache._planes, *(extra[0]._planes if extra else ())), extents
    ):
        if new:  # before the copy, whose rows of no request may be among the new tokens
            _append_new(call, new)
        if not attend:
            return
        decode(staged := replace(call, out=(copy := out.clone())))
        out.copy_(copy)
        call.lse = staged.lse
        return
    if new_lse:
        call.lse = new_lse()
    if new:
        _append_new(call, new)
        if not attend:
            return
    launch(call)


def _append_new(call: Call, new: Tokens) -> None:
    try:
        append(call.cache, *new, call.backend)
    except (TypeError, ValueError) as error:
        raise in_argument("new", error) from None


def _in_pages(cache: KVCache) -> KVCache:
    """The same cache with 2 or 3 axes, to be read whole or newly filled."""
    data, scales, rope = cache.tensors
    if data.ndim in (2, 3):
        return cache
    if scales is not None and cache._pool.format.scales_apart:
        scales = scales.reshape(-1, scales.shape[-1])
    rope = None if rope is None else rope.reshape(-1, rope.shape[-1])
    return KVCache(
        data.reshape(-1, data.shape[-1]), cache.format, scales=scales, rope=rope, latent=cache.latent
    )


def _rows(values: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], cache: KVCache) -> Tensor:
    """As `[tokens, width]`, which writing to the cache leaves as it is."""
    if len(shape) != 2:
        values = values.reshape(-1, shape[-1])
        shape, strides = values.shape, values.stride()
    extent = ((shape[0] - 1) * strides[0] + shape[1]) * values.dtype.itemsize
    return values.clone() if overlap((values, *cache._planes), (extent, *cache._pool.extents)) else values


def append(
    cache: KVCache, kv: Tensor, kv_rope: Tensor | None, slots: Tensor | None, backend: str | None
) -> None:
    """Without `slots`, `cache` is fresh and gets a token in every slot."""
    pool, shape, strides = pool_of(cache), kv.shape, kv.stride()
    # A call passes the checks if one of its form has, and its leading axes agree.
    form: tuple[object, ...] | None = None
    if isinstance(slots, Tensor) and shape and slots.shape == shape[:-1] and 0 < slots.numel() <= MAX_COUNT:
        form = pool, backend, shape[-1], strides[-1], kv.dtype, kv.device, slots.dtype, slots.device
    if kv_rope is not None:
        rope_shape, rope_strides = kv_rope.shape, kv_rope.stride()
        agrees = form and rope_shape and rope_shape[:-1] == slots.shape  # type: ignore[union-attr]
        form = (form, rope_shape[-1], rope_strides[-1], kv_rope.dtype, kv_rope.device) if agrees else None
    if (kept := dispatch.launchers.get(form)) is None:
        check_append(pool, kv, kv_rope, slots)
        cache = _in_pages(cache)
        chosen = dispatch.choose(kv.device, cache._pool, backend)
        if not kv.numel():
            return
        kept = chosen.build_append(cache._pool, kv.dtype), dispatch.gpu_of(kv.device)
        if form:
            dispatch.launchers.keep(form, kept)
    write, gpu = kept
    if slots is not None and len(shape) != 2:
        slots = slots.reshape(-1)
    rotary = (
        None if kv_rope is None or not rope_shape[-1] else _rows(kv_rope, rope_shape, rope_strides, cache)
    )
    _on(gpu, write, cache, _rows(kv, shape, strides, cache), rotary, slots)


def dequantize(cache: KVCache, slots: Tensor | None, dtype: torch.dtype, backend: str | None) -> Tensor:
    pool = pool_of(cache)
    device, width = pool.data.device, pool.widths.total
    leading = pool.data.shape[:-1] if slots is None else check_slots(slots, pool).shape
    cache = _in_pages(cache)
    chosen = dispatch.choose(device, cache._pool, backend)
    out = torch.empty((*leading, width), dtype=dtype, device=device)
    if out.numel():
        form = cache._pool, chosen, dtype
        read = dispatch.launchers.get(form) or dispatch.launchers.keep(
            form, chosen.build_gather(cache._pool, dtype)
        )
        slots = None if slots is None else slots.reshape(-1)
        _on(dispatch.gpu_of(device), read, cache, out.view(-1, width), None, slots)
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
        _on(dispatch.gpu_of(outs.device), chosen.merge, outs, lses, out.view(rows, width), lse.view(rows))
    return out, lse
