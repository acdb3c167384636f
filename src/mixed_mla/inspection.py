"""The public functions that look at a decode call without making it."""

from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .cache import KVCache, check_scale
from .host import requests, stored
from .layouts import Layout
from .spec import Spec, Values, checked_scale, describe, unpair

CHUNK = 1 << 16  # tokens that `validate` checks at once


def spec_of(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float = 1.0,
    causal: bool = True,
    out: Tensor | None = None,
    return_lse: bool = False,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> Spec:
    checked_scale(softmax_scale)
    signature = dispatch.signature(*unpair("q", q), q_indptr, q_scale, cache, layout, out)
    return describe(*signature, causal, return_lse, batch_invariant)  # type: ignore[call-arg]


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


def validate(
    q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any
) -> None:
    """Make decode's checks, then check what decode cannot: the layout, `q_indptr` and the scales in use.

    Takes decode's keywords. Raises a ValueError that names the request and the value. Waits for the device.
    """
    spec = spec_of(q, cache, layout, **options)
    chosen = dispatch.choose(spec.device, spec, backend)
    _check_scale("q_scale", options.get("q_scale"))
    if spec.pool.format.scaling == "tensor":
        _check_scale("The cache's scale", cache.scales)
    # One copy of the layout spares a wait for the device at each request.
    on_host = Layout(layout._kind, *(None if tensor is None else tensor.cpu() for tensor in layout._tensors))
    for request in requests(unpair("q", q)[0], options.get("q_indptr"), cache, on_host):
        for _, slots in request.chunks(CHUNK):
            if spec.pool.format.block:
                _check_block_scales(request.number, cache, slots.to(spec.device), chosen.SERVES.largest_scale)


def explain(q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any) -> str:
    """Which back end and configuration `decode` would run, and why not the others. Takes its keywords."""
    spec = spec_of(q, cache, layout, **options)
    lines, chosen = [], False
    for name, reason in dispatch.verdicts(spec.device, spec, backend):
        if reason is None:
            lines.append(f"{name} {'could run' if chosen else 'runs'}: {dispatch.load(name).summary(spec)}")
            chosen = True
        else:
            lines.append(f"{name} declines: {reason}")
    return "\n".join(lines)


def warmup(q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any) -> int:
    """Compile what such a `decode` needs at any batch size and length, and `append` and `dequantize` too.

    Takes decode's keywords, and reads no value. Returns the bytes of scratch memory that the call takes.
    """
    spec = spec_of(q, cache, layout, **options)
    chosen = dispatch.choose(spec.device, spec, backend)
    chosen.warm_up(spec)
    return chosen.build(spec).scratch_bytes
