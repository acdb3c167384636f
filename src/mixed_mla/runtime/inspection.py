"""The public functions that look at a decode call without making it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Call, Sizes, Spec
from ..cache import KVCache, check_scale
from ..data.host import requests, stored
from ..layouts import Layout
from . import dispatch
from .checks import Values, check, checked_extra, checked_scale, sizes_of, unpair
from .joined import parts_of
from .signature import FLAGS, TENSORS, signature_of

CHUNK = 1 << 16  # tokens that `validate` checks at once
# Of decode's keywords. It has none for softmax_scale, which is no part of a spec.
DEFAULTS: dict[str, Any] = dict.fromkeys(set(TENSORS) - {"q", "q_rope"}) | dict.fromkeys(FLAGS, False)
DEFAULTS |= {"causal": True, "softmax_scale": 1.0, "backend": None, "extra": None}


def examine(q: Values, cache: KVCache, layout: Layout, **options: Any) -> tuple[Spec, Sizes]:
    """Takes decode's keywords, and makes its checks."""
    for name in options.keys() - DEFAULTS.keys():
        raise TypeError(f"decode has no argument {name!r}.")
    latent, rotary = unpair("q", q)
    call = Call(q=latent, q_rope=rotary, cache=cache, layout=layout, **DEFAULTS | options)
    checked_scale(call.softmax_scale)
    if call.extra is not None:
        call.extra = checked_extra(call.extra)
    spec = check(call, signature := signature_of(call))
    return spec, sizes_of(call, signature, spec)


def _check_scale(name: str, scale: Tensor | None) -> None:
    if scale is not None:
        check_scale(name, scale.item())


def _check_block_scales(request: int, cache: KVCache, slots: Tensor, largest: dict[str, float]) -> None:
    scales = cache._pool.format.block_scales(*stored(cache, slots))
    limit = largest.get(cache.format, torch.finfo(torch.float32).max)
    if len(bad := (~((scales >= 0) & (scales <= limit))).nonzero()):
        token, block = bad[0]
        raise ValueError(
            f"Request {request}: slot {slots[token]} has a scale of {scales[token, block]:g}; expected 0 to "
            f"{limit:g}. Its values were not finite or too large, or its bytes are not {cache.format!r}."
        )


def _check_tokens(
    q: Tensor, q_indptr: Tensor | None, cache: KVCache, layout: Layout, largest: dict[str, float]
) -> None:
    format = cache._pool.format
    if format.one_scale:
        _check_scale("The cache's scale", cache.scales)
    # One copy of the layout spares a wait for the device at each request.
    on_host = Layout(layout.kind, *(None if tensor is None else tensor.cpu() for tensor in layout.tensors))
    for request in requests(q, q_indptr, cache, on_host):
        for _, slots in request.chunks(CHUNK):
            if format.blocks:
                _check_block_scales(request.number, cache, slots.to(q.device), largest)


def validate(
    q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any
) -> None:
    """Make decode's checks, then check what decode cannot: the layout, `q_indptr` and the scales in use.

    Takes decode's keywords. Raises a ValueError that names the request and the value. Waits for the device.
    """
    spec, _ = examine(q, cache, layout, **options)
    chosen = dispatch.choose(spec.device, spec, backend)
    _check_scale("q_scale", options.get("q_scale"))
    if (sinks := options.get("sinks")) is not None and len(bad := sinks.isnan().nonzero()):
        raise ValueError(f"sinks is NaN for head {bad[0].item()}.")
    check_tokens = partial(
        _check_tokens, unpair("q", q)[0], options.get("q_indptr"), largest=chosen.SERVES.largest_scale
    )
    check_tokens(cache, layout)
    if spec.extra:
        try:
            check_tokens(*options["extra"])
        except ValueError as error:
            raise type(error)(f"In extra: {error}") from None


def explain(q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any) -> str:
    """Which back end and configuration `decode` would run, and why not the others. Takes its keywords."""
    spec, sizes = examine(q, cache, layout, **options)
    lines, chosen = [], False
    for name, reason in dispatch.verdicts(spec.device, spec, backend):
        if reason is None:
            summary = dispatch.launcher_of(dispatch.load(name), spec).summary(sizes)
            lines.append(f"{name} {'could run' if chosen else 'runs'}: {summary}")
            chosen = True
        else:
            lines.append(f"{name} declines: {reason}")
    return "\n".join(lines)


def warmup(q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any) -> int:
    """Compile what such a `decode` needs at any batch size and length, and `append` and `dequantize` too.

    Takes decode's keywords, and reads no value. Returns the bytes of scratch memory that the call takes.
    """
    spec, sizes = examine(q, cache, layout, **options)
    launcher = dispatch.launcher_of(dispatch.choose(spec.device, spec, backend), spec)
    launcher.warm_up(sizes)
    for part in parts_of(spec):
        codec = dispatch.choose(spec.device, part.pool, backend)
        codec.build_append(part.pool, spec.out_dtype)
        codec.build_gather(part.pool, spec.out_dtype)
    return launcher.scratch_bytes(sizes)
