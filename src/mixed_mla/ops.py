"""The public functions as torch operators, for torch.compile. Eager calls skip these: one costs 5 µs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import eager
from .cache import KVCache
from .formats import LATENT, WIDTH
from .layouts import Layout
from .spec import result_dtype

_library = torch.library.Library("mixed_mla", "DEF")
_F = TypeVar("_F", bound=Callable[..., Any])

_CALL = (
    "Tensor q, Tensor? q_rope, Tensor? q_indptr, Tensor? q_scale, "
    "str format, Tensor data, Tensor? scales, Tensor? rope, "
    "str kind, Tensor? indptr, Tensor? indices, Tensor? lengths, "
    "float softmax_scale, bool causal, bool batch_invariant, str? backend, bool return_lse"
)


def _operator(name: str, schema: str, fake: Callable[..., Any]) -> Callable[[_F], _F]:
    def register(body: _F) -> _F:
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mixed_mla::{name}", fake, lib=_library)
        return body

    return register


def _fake_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:-1] if wanted else 0, dtype=torch.float32)


def _fake_decode(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    format, return_lse = rest[3], rest[15]
    return q.new_empty((*q.shape[:-1], LATENT), dtype=result_dtype(q.dtype, format)), _fake_lse(q, return_lse)


@_operator("decode", f"({_CALL}) -> (Tensor, Tensor)", _fake_decode)
def _decode(*call: Any, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so an LSE that was not asked for is an empty tensor."""
    format, data, scales, rope = call[4:8]
    cache, layout = KVCache(data, format, scales=scales, rope=rope), Layout(*call[8:12])
    out, lse = eager.decode(*call[:4], cache, layout, *call[12:16], out, call[16])  # type: ignore[call-arg]
    return out, _fake_lse(out, False) if lse is None else lse


@_operator("decode_into", f"(Tensor(a!) out, {_CALL}) -> Tensor", lambda _, *call: _fake_decode(*call)[1])
def _decode_into(out: Tensor, *call: Any) -> Tensor:
    return _decode(*call, out=out)[1]


@_operator(
    "append",
    "(str format, Tensor(a!) data, Tensor(b!)? scales, Tensor(c!)? rope, "
    "Tensor kv, Tensor? kv_rope, Tensor? slots, str? backend) -> ()",
    lambda *_: None,
)
def _append(format: str, data: Tensor, scales: Tensor | None, rope: Tensor | None, *rest: Any) -> None:
    eager.append(KVCache(data, format, scales=scales, rope=rope), *rest)


def _fake_dequantize(_: str, data: Tensor, *rest: Any) -> Tensor:
    slots, dtype = rest[2:4]
    return data.new_empty((*(data.shape[:-1] if slots is None else slots.shape), WIDTH), dtype=dtype)


@_operator(
    "dequantize",
    "(str format, Tensor data, Tensor? scales, Tensor? rope, Tensor? slots, ScalarType dtype, str? backend)"
    " -> Tensor",
    _fake_dequantize,
)
def _dequantize(format: str, data: Tensor, scales: Tensor | None, rope: Tensor | None, *rest: Any) -> Tensor:
    return eager.dequantize(KVCache(data, format, scales=scales, rope=rope), *rest)


_operator(
    "merge",
    "(Tensor outs, Tensor lses, str? backend) -> (Tensor, Tensor)",
    lambda outs, lses, _: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
)(eager.merge)

compiled = torch.ops.mixed_mla
