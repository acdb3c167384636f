"""The public functions that look at a decode call without making it."""

from typing import Any

from torch import Tensor

from . import dispatch
from .cache import KVCache
from .host import requests
from .layouts import Layout
from .spec import Spec, Values, describe, unpair

CHUNK = 1 << 20  # tokens whose pages `validate` checks at once


def spec_of(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float = 1.0,  # no part of a spec, but callers pass on the keywords of their `decode`
    causal: bool = True,
    out: Tensor | None = None,
    return_lse: bool = False,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> Spec:
    signature = dispatch.signature(*unpair("q", q), q_indptr, q_scale, cache, layout, out)
    return describe(*signature, causal, return_lse, batch_invariant)  # type: ignore[call-arg]


def validate(
    q: Values, cache: KVCache, layout: Layout, *, backend: str | None = None, **options: Any
) -> None:
    """Make decode's checks, then check the values of the layout and of `q_indptr`, which decode cannot.

    Takes decode's keywords. Raises a ValueError that names the request and the value. Waits for the device.
    """
    spec = spec_of(q, cache, layout, **options)
    dispatch.choose(spec.device, spec, backend)
    # One copy of the layout spares a wait for the device at each request.
    on_host = Layout(layout._kind, *(None if tensor is None else tensor.cpu() for tensor in layout._tensors))
    for request in requests(unpair("q", q)[0], options.get("q_indptr"), cache, on_host):
        for _ in request.chunks(CHUNK):
            pass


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
