"""The public functions as torch operators, for torch.compile. Eager calls skip these: one costs 5 µs."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..backends.contract import Call
from ..cache import KVCache
from ..formats import FORMATS
from ..layouts import Layout
from . import eager
from .checks import result_dtype

_library = torch.library.Library("mixed_mla", "DEF")
_F = TypeVar("_F", bound=Callable[..., Any])

_CACHE = "str format, Tensor data, Tensor? scales, Tensor? rope"
_SCHEMAS: dict[Any, str] = {
    Tensor: "Tensor {}",
    Tensor | None: "Tensor? {}",
    float: "float {}",
    bool: "bool {}",
    str | None: "str? {}",
    KVCache: _CACHE,
    Layout: "str kind, Tensor? indptr, Tensor? indices, Tensor? lengths",
}
_INPUTS = {field.name: field.type for field in fields(Call) if field.name not in ("out", "lse")}
_CALL = ", ".join(_SCHEMAS[kind].format(name) for name, kind in _INPUTS.items())
_FORMAT_AT, _RETURN_LSE_AT = (_CALL.split(", ").index(x) for x in ("str format", "bool return_lse"))


def flatten(call: Call) -> list[Any]:
    """A call's inputs, as the operators take them."""
    flat: list[Any] = []
    for name, kind in _INPUTS.items():
        value = getattr(call, name)
        if kind is KVCache:
            data, scales, rope = value.tensors
            # Inductor cannot lower an operator that takes E8M0 and mutates.
            if scales is not None and scales.dtype == torch.float8_e8m0fnu:
                scales = scales.view(torch.uint8)
            flat += value.format, data, scales, rope
        else:
            flat += (value.kind, *value.tensors) if kind is Layout else (value,)
    return flat


def _cache(flat: Iterator[Any]) -> KVCache:
    format = next(flat)
    return KVCache(next(flat), format, scales=next(flat), rope=next(flat))


def _input(kind: Any, flat: Iterator[Any]) -> Any:
    if kind is Layout:
        return Layout(next(flat), next(flat), next(flat), next(flat))
    return _cache(flat) if kind is KVCache else next(flat)


def _operator(name: str, schema: str, fake: Callable[..., Any]) -> Callable[[_F], _F]:
    def register(body: _F) -> _F:
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixed_mla::{name}", fake, lib=_library)
        return body

    return register


def _fake_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:-1] if wanted else 0, dtype=torch.float32)


def _fake_decode(*flat: Any) -> tuple[Tensor, Tensor]:
    q, format = flat[0], FORMATS[flat[_FORMAT_AT]]
    out = q.new_empty((*q.shape[:-1], format.widths.latent), dtype=result_dtype(q.dtype, format))
    return out, _fake_lse(q, flat[_RETURN_LSE_AT])


@_operator("decode", f"({_CALL}) -> (Tensor, Tensor)", _fake_decode)
def _decode(*flat: Any, out: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
    """An operator cannot return None, so an LSE that was not asked for is an empty tensor."""
    rest = iter(flat)
    eager.decode(call := Call(**{name: _input(kind, rest) for name, kind in _INPUTS.items()}, out=out))
    return call.out, _fake_lse(call.q, False) if call.lse is None else call.lse


@_operator("decode_into", f"(Tensor(a!) out, {_CALL}) -> Tensor", lambda _, *flat: _fake_decode(*flat)[1])
def _decode_into(out: Tensor, *flat: Any) -> Tensor:
    return _decode(*flat, out=out)[1]


@_operator(
    "append",
    "(str format, Tensor(a!) data, Tensor(b!)? scales, Tensor(c!)? rope, "
    "Tensor kv, Tensor? kv_rope, Tensor? slots, str? backend) -> ()",
    lambda *_: None,
)
def _append(*flat: Any) -> None:
    rest = iter(flat)
    eager.append(_cache(rest), *rest)


def _fake_dequantize(format: str, data: Tensor, *rest: Any) -> Tensor:
    slots, dtype = rest[2:4]
    leading = data.shape[:-1] if slots is None else slots.shape
    return data.new_empty((*leading, FORMATS[format].widths.total), dtype=dtype)


@_operator(
    "dequantize", f"({_CACHE}, Tensor? slots, ScalarType dtype, str? backend) -> Tensor", _fake_dequantize
)
def _dequantize(*flat: Any) -> Tensor:
    rest = iter(flat)
    return eager.dequantize(_cache(rest), *rest)


_operator(
    "merge",
    "(Tensor outs, Tensor lses, str? backend) -> (Tensor, Tensor)",
    lambda outs, lses, _: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
)(eager.merge)

compiled = torch.ops.mixed_mla
