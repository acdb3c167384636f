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
from .checks import (
    Tokens,
    Values,
    check,
    check_append,
    checked_extra,
    checked_new,
    checked_scale,
    in_argument,
    sizes_of,
    unpair,
)
from .joined import parts_of
from .signature import FLAGS, TENSORS, signature_of

CHUNK = 1 << 16  # tokens that `validate` checks at once
# Of decode's keywords. It has none for softmax_scale, which is no part of a spec.
DEFAULTS: dict[str, Any] = dict.fromkeys(set(TENSORS) - {"q", "q_rope"}) | dict.fromkeys(FLAGS, False)
DEFAULTS |= {"causal": True, "softmax_scale": 1.0, "backend": None, "extra": None, "new": None}


def examine(q: Values, cache: KVCache, layout: Layout, **options: Any) -> tuple[Spec, Sizes]:
    """Takes decode's keywords, and makes its checks."""
    for name in options.keys() - DEFAULTS.keys():
        raise TypeError(f"decode has no argument {name!r}.")
    latent, rotary = unpair("q", q)
    options = DEFAULTS | options
    new = options.pop("new")
    call = Call(q=latent, q_rope=rotary, cache=cache, layout=layout, **options)
    checked_scale(call.softmax_scale)
    if call.extra is not None:
        call.extra = checked_extra(call.extra)
    spec = check(call, signature := signature_of(call))
    if new is not None:
        tokens = checked_new(new)
        try:
            check_append(spec.pool, *tokens)
        except (TypeError, ValueError) as error:
            raise in_argument("new", error) from None
    return spec, sizes_of(call, signature, spec)


def _new_of(options: dict[str, Any]) -> Tokens | None:
    return None if options.get("new") is None else checked_new(options["new"])


def _check_scale(name: str, scale: Tensor | None) -> None:
    if scale is not None:
        check_scale(name, scale.item())


def _check_block_scales(
    who: str, format: str, scales: Tensor, slots: Tensor, largest: dict[str, float]
) -> None:
    limit = largest.get(format, torch.finfo(torch.float32).max)
    if len(bad := (~((scales >= 0) & (scales <= limit))).nonzero()):
        token, block = bad[0]
        raise ValueError(
            f"{who}: slot {slots[token]} has a scale of {scales[token, block]:g}; expected 0 to "
            f"{limit:g}. Its values were not finite or too large, or its bytes are not {format!r}."
        )


def _check_new(cache: KVCache, new: Tokens, largest: dict[str, float]) -> None:
    pool, slots = cache._pool, new[2].reshape(-1).long()
    if len(bad := slots[(slots < -1) | (slots >= pool.slots)]):
        raise ValueError(
            f"In new: slots holds {bad[0].item()}; expected -1, or one of the cache's {pool.slots} slots."
        )
    real = (slots >= 0).nonzero()[:, 0]
    distinct, counts = slots[real].unique(return_counts=True)
    if len(bad := distinct[counts > 1]):
        raise ValueError(f"In new: slots holds {bad[0].item()} more than once; only -1 may repeat.")
    if pool.format.blocks and len(real):
        parts = [part.detach().reshape(len(slots), part.shape[-1]) for part in new[:2] if part is not None]
        for own in real.split(CHUNK):
            encoded = pool.format.encode(torch.cat([part[own] for part in parts], 1).float(), None)
            _check_block_scales(
                "In new", cache.format, pool.format.block_scales(*encoded), slots[own], largest
            )


def _check_tokens(
    q: Tensor,
    q_indptr: Tensor | None,
    cache: KVCache,
    layout: Layout,
    replaced: Tensor | None,
    largest: dict[str, float],
) -> None:
    """The slots `replaced` may hold anything, since `new` writes them before they are read."""
    format = cache._pool.format
    if format.one_scale:
        _check_scale("The cache's scale", cache.scales)
    # One copy of the layout spares a wait for the device at each request.
    on_host = Layout(layout.kind, *(None if tensor is None else tensor.cpu() for tensor in layout.tensors))
    for request in requests(q, q_indptr, cache, on_host):
        for _, slots in request.chunks(CHUNK):
            if format.blocks:
                slots = slots.to(q.device)
                slots = slots if replaced is None else slots[~torch.isin(slots, replaced.long())]
                scales = format.block_scales(*stored(cache, slots))
                _check_block_scales(f"Request {request.number}", cache.format, scales, slots, largest)


def validate(
    q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any
) -> None:
    """Make decode's checks, then check what decode cannot: the layout, `q_indptr`, slots and scales in use.

    Takes decode's keywords, and writes nothing. Raises a ValueError that names the request and the value.
    Waits for the device.
    """
    spec, _ = examine(q, cache, layout, **options)
    largest = dispatch.choose(spec.device, spec, backend).SERVES.largest_scale
    _check_scale("q_scale", options.get("q_scale"))
    if (sinks := options.get("sinks")) is not None and len(bad := sinks.isnan().nonzero()):
        raise ValueError(f"sinks is NaN for head {bad[0].item()}.")
    if new := _new_of(options):
        _check_new(cache, new, largest)
    check_tokens = partial(_check_tokens, unpair("q", q)[0], options.get("q_indptr"), largest=largest)
    replaced = new[2] if new else None
    check_tokens(cache, layout, replaced)
    if spec.extra:
        far, far_layout = options["extra"]
        same = spec.extra.pool is spec.pool and far.data.data_ptr() == cache.data.data_ptr()
        try:
            check_tokens(far, far_layout, replaced if same else None)
        except ValueError as error:
            raise in_argument("extra", error) from None


def explain(q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any) -> str:
    """Which back end and configuration `decode` would run, and why not the others. Takes its keywords."""
    spec, sizes = examine(q, cache, layout, **options)
    lines, chosen, first = [], False, ""
    if (new := _new_of(options)) and new[2].numel():
        writers = (name for name, reason in dispatch.verdicts(spec.device, spec.pool, backend) if not reason)
        first = f"an append by {next(writers, None)}; then "
    for name, reason in dispatch.verdicts(spec.device, spec, backend):
        if reason is None:
            summary = dispatch.launcher_of(dispatch.load(name), spec).summary(sizes)
            lines.append(f"{name} {'could run' if chosen else 'runs'}: {first}{summary}")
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
    if new := _new_of(options):
        dispatch.choose(spec.device, spec.pool, backend).build_append(spec.pool, new[0].dtype)
    return launcher.scratch_bytes(sizes)
