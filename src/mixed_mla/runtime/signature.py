"""All that the host knows of a decode call without reading the device, as keys that are quick to make."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor

from ..backends.contract import Call
from ..cache import pool_of
from ..data.facts import ALIGNMENT, Facts, Raw, raw
from ..layouts import addressing_of

TENSORS = tuple(x.name for x in fields(Call) if x.type in (Tensor, Tensor | None) and x.name != "lse")
FLAGS = tuple(x.name for x in fields(Call) if x.type is bool)
LABELS = {name: name for name in TENSORS} | {"q_rope": "q's rotary part"}  # as errors call them

# The cache's pool and the layout's form, the same of `extra`, FLAGS and the back end's name; then the `Raw`
# of each of TENSORS.
Signature = tuple[tuple[Any, ...], tuple[Raw, ...]]
_CACHES = (
    "call.cache._pool, call.layout._addressing.form, "
    "call.extra and (call.extra[0]._pool, call.extra[1]._addressing.form)"
)

# Written out from the fields of `Call`, so that no option can be left out. A loop would cost 2 µs more.
_read: Callable[[Call], Signature] = eval(
    "lambda call: (({}, {}, call.backend), ({},))".format(
        _CACHES,
        ", ".join(f"call.{name}" for name in FLAGS),
        ", ".join(f"None if call.{x} is None else raw({label!r}, call.{x})" for x, label in LABELS.items()),
    ),
    {"raw": raw},
)


def signature_of(call: Call) -> Signature:
    """Calls of one signature differ only in their values, and in the sizes and strides of their layouts."""
    try:
        return _read(call)
    except AttributeError:  # these say what is wrong
        pool_of(call.cache), addressing_of(call.layout)
        raise


def form_of(tensor: tuple[Any, ...]) -> Any:
    """What stays the same when a tensor's first axis grows, or its outer strides change but stay aligned."""
    shape, strides, dtype, device, skew = tensor
    if not strides:
        return tensor
    aligned = not (skew or math.gcd(*strides[:-1]) * dtype.itemsize % ALIGNMENT)
    first, *rest = shape
    return *rest, first if first < 2 else 2, dtype, device, strides[-1] if aligned else (strides, skew)


def facts_of(signature: Signature) -> dict[str, Facts]:
    """Of the tensors that were given, by their names in `Call`."""
    given = zip(LABELS.items(), signature[1], strict=True)
    return {name: Facts.required(label, own) for (name, label), own in given if own is not None}
