"""The public functions as torch operators, for torch.compile. Eager calls skip these: one costs 5 µs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..backends.contract import Call, Extra
from ..cache import KVCache, latent_of
from ..formats import FORMATS, with_latent
from ..layouts import Layout
from . import eager
from .checks import Tokens, result_dtype

_library = torch.library.Library("mixed_mla", "DEF")
_F = TypeVar("_F", bound=Callable[..., Any])

_CACHE = "str format, int? latent, Tensor data, Tensor? scales, Tensor? rope"
_WRITTEN = "str format, int? latent, Tensor(a!) data, Tensor(b!)? scales, Tensor(c!)? rope"
_LAYOUT = "str kind, Tensor? indptr, Tensor? indices, Tensor? lengths"
_EXTRA = [re.sub(r"\?? ", "? extra_", argument) for argument in f"{_CACHE}, {_LAYOUT}".split(", ")]
_SCHEMAS: dict[Any, str] = {
    Tensor: "Tensor {}",
    Tensor | None: "Tensor? {}",
    float: "float {}",
    bool: "bool {}",
    str | None: "str? {}",
    KVCache: _CACHE,
    Layout: _LAYOUT,
    Extra | None: ", ".join(_EXTRA),
}
_INPUTS = {field.name: field.type for field in fields(Call) if field.name not in ("out", "lse")}
_CALL = ", ".join(_SCHEMAS[kind].format(name) for name, kind in _INPUTS.items())
_FORMAT_AT, _RETURN_LSE_AT = (_CALL.split(", ").index(x) for x in ("str format", "bool return_lse"))
_CACHE_AT = slice(_FORMAT_AT, _FORMAT_AT + len(_CACHE.split(", ")))
_NEW = f"Tensor(d!)? out, Tensor kv, Tensor? kv_rope, Tensor slots, {_CALL.replace(_CACHE, _WRITTEN)}"


def flat_cache(cache: KVCache) -> tuple[Any, ...]:
    return cache.format, cache._latent, *cache.tensors


def _flat_read(cache: KVCache) -> tuple[Any, ...]:
    format, latent, data, scales, rope = flat_cache(cache)
    # Inductor cannot lower an operator that takes E8M0 and mutates.
    if scales is not None and scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return format, latent, data, scales, rope


def flatten(call: Call, writes: bool = False) -> list[Any]:
    """A call's inputs, as the operators take them. `writes` is for one that writes to the cache."""
    flat: list[Any] = []
    for name, kind in _INPUTS.items():
        value = getattr(call, name)
        if kind is KVCache:
            flat += flat_cache(value) if writes else _flat_read(value)
        elif name == "extra":
            flat += (
                [None] * len(_EXTRA)
                if value is None
                else (*_flat_read(value[0]), value[1].kind, *value[1].tensors)
            )
        else:
            flat += (value.kind, *value.tensors) if kind is Layout else (value,)
    return flat


def _cache(flat: Iterator[Any]) -> KVCache:
    format, latent = next(flat), next(flat)
    return KVCache(next(flat), format, scales=next(flat), rope=next(flat), latent=latent)


def _input(kind: Any, flat: Iterator[Any]) -> Any:
    if kind is Layout:
        return Layout(next(flat), next(flat), next(flat), next(flat))
    if kind == Extra | None:
        own = [next(flat) for _ in _EXTRA]
        return own[0] and (_cache(rest := iter(own)), _input(Layout, rest))
    return _cache(flat) if kind is KVCache else next(flat)


def _call(flat: tuple[Any, ...], out: Tensor | None) -> Call:
    rest = iter(flat)
    return Call(**{name: _input(kind, rest) for name, kind in _INPUTS.items()}, out=out)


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
    q, (format, latent, data, _, rope, *_) = flat[0], flat[_FORMAT_AT:]
    shape = *q.shape[:-1], latent_of(format, latent, data, rope)
    out = q.new_empty(shape, dtype=result_dtype(q.dtype, FORMATS[format]))
    return out, _fake_lse(q, flat[_RETURN_LSE_AT])


@_operator("decode", f"({_CALL}) -> (Tensor, Tensor)", _fake_decode)
def _decode(*flat: Any, out: Tensor | None = None, new: Tokens | None = None) -> tuple[Tensor | None, Tensor]:
    """An operator cannot return None, so an LSE that was not asked for is an empty tensor."""
    eager.decode(call := _call(flat, out), new)
    return call.out, _fake_lse(call.q, False) if call.lse is None else call.lse


@_operator("decode_into", f"(Tensor(a!) out, {_CALL}) -> Tensor", lambda _, *flat: _fake_decode(*flat)[1])
def _decode_into(out: Tensor, *flat: Any) -> Tensor:
    return _decode(*flat, out=out)[1]


@_operator(
    "append", f"({_WRITTEN}, Tensor kv, Tensor? kv_rope, Tensor? slots, str? backend) -> ()", lambda *_: None
)
def _append(*flat: Any) -> None:
    rest = iter(flat)
    eager.append(_cache(rest), *rest)


def _fake_append_and_decode(out: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    result, lse = _fake_decode(*rest[3:])
    return result if out is None else out.new_empty(0), lse


@_operator("append_and_decode", f"({_NEW}) -> (Tensor, Tensor)", _fake_append_and_decode)
def _append_and_decode(out: Tensor | None, *rest: Any) -> tuple[Tensor | None, Tensor]:
    """Where `out` is given, the first result is empty."""
    result, lse = _decode(*rest[3:], out=out, new=rest[:3])
    return result if out is None else out.new_empty(0), lse


@_operator("append_for_decode", f"({_NEW.replace('(d!)', '')}) -> ()", lambda *_: None)
def _append_for_decode(out: Tensor | None, *rest: Any) -> None:
    """The checks of both, and the append alone."""
    eager.decode(_call(rest[3:], out), rest[:3], attend=False)


def _decode_new(out: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """Runs while a graph is traced. An operator's other inputs would not see what it writes to the cache."""
    flat = rest[3:]
    cache, others = (
        [x.untyped_storage() for x in own if isinstance(x, Tensor)]
        for own in (flat[_CACHE_AT], (*flat[: _CACHE_AT.start], *flat[_CACHE_AT.stop :]))
    )
    if not any(first is second for first in cache for second in others):
        return compiled.append_and_decode(out, *rest)
    compiled.append_for_decode(out, *rest)
    return compiled.decode(*flat) if out is None else (out.new_empty(0), compiled.decode_into(out, *flat))


_library.define(f"decode_new({_NEW}) -> (Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("decode_new", _decode_new, "CompositeImplicitAutograd")


def _fake_dequantize(format: str, latent: int | None, data: Tensor, *rest: Any) -> Tensor:
    """Tensors that fit no width are refused when the operator runs."""
    rope, slots, dtype = rest[1:4]
    leading = data.shape[:-1] if slots is None else slots.shape
    size = sum(x.shape[-1] * x.dtype.itemsize for x in (data, rope) if x is not None)
    choices = with_latent(format, int(latent_of(format, latent, data, rope)))
    fitting = next((x for x in choices if x.token_bytes == size), FORMATS[format])
    return data.new_empty((*leading, fitting.widths.total), dtype=dtype)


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
