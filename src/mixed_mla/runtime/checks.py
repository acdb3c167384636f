"""The checks of a decode call. `check_spec` runs once for each form of call, `check_sizes` at each size."""

import math
import numbers

import torch
from torch import Tensor

from ..backends.contract import RowStrides, Sizes, Spec
from ..cache import Pool, addressable
from ..data.facts import Facts
from ..formats import Format, Widths
from ..layouts import Addressing, check_indptr
from .signature import FLAGS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8_QUERIES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LARGEST_SCALE = 3e38  # of the softmax: kernels take it as a float32

Values = Tensor | tuple[Tensor, Tensor] | list[Tensor]  # as wide as a token, or a (latent, rotary) pair
Tensors = dict[str, Facts]  # see signature.Given


def unpair(name: str, values: Values) -> tuple[Tensor, Tensor | None]:
    if isinstance(values, Tensor):
        return values, None
    if isinstance(values, tuple | list) and len(values) == 2:
        latent, rotary = values
        if isinstance(latent, Tensor) and isinstance(rotary, Tensor):
            return latent, rotary
    raise TypeError(f"{name} is a {type(values).__name__}; expected a tensor or a (latent, rotary) pair.")


def checked_scale(softmax_scale: float) -> float:
    if not isinstance(softmax_scale, numbers.Real):
        raise TypeError(f"softmax_scale is a {type(softmax_scale).__name__}; expected a float.")
    if not -LARGEST_SCALE < softmax_scale < LARGEST_SCALE:
        raise ValueError(f"softmax_scale is {softmax_scale}; expected a finite number.")
    return float(softmax_scale)


def check_width(values: Facts, rotary: Facts | None, widths: Widths) -> None:
    """For q, and for the tokens to append."""
    if rotary is None:
        if values.shape[-1:] != (widths.total,):
            parts = f"{widths.latent} latent + {widths.rotary} rotary"
            raise values.wrong_shape(f"a last axis of {widths.total} ({parts}), or a (latent, rotary) pair")
    else:
        if values.shape[-1:] != (widths.latent,):
            raise values.wrong_shape(
                f"a last axis of {widths.latent} in the first of a (latent, rotary) pair"
            )
        rotary.expect_shape((*values.shape[:-1], widths.rotary))
        rotary.expect_dtype([values.dtype], ", like the latent part")
        rotary.expect_beside(values)
        rotary.expect_dense_rows()
    values.expect_dense_rows()


def result_dtype(q_dtype: torch.dtype, format: Format) -> torch.dtype:
    return format.queries[0] if q_dtype in FP8_QUERIES else q_dtype


def _check_query(q: Facts, q_rope: Facts | None, q_scale: Facts | None, pool: Pool) -> None:
    if q.ndim not in (3, 4) or q.shape[-2] == 0:
        width = pool.widths.total
        raise q.wrong_shape(f"[batch, heads, {width}] or [batch, q_len, heads, {width}], with a head or more")
    check_width(q, q_rope, pool.widths)
    q.expect_beside(pool.data._replace(name="cache"))
    q.expect_dtype(pool.format.queries + FP8_QUERIES, f" with a cache in format {pool.format.name!r}")
    if (q.dtype in FP8_QUERIES) != (q_scale is not None):
        raise ValueError(f"q has dtype {q.dtype}: q_scale goes with an fp8 q, always and only.")
    if q_scale:
        q_scale.expect_dtype([torch.float32])
        q_scale.expect_beside(q)


def _check_batch(q: Facts, q_indptr: Facts | None, layout: Addressing) -> None:
    name, batch = ("q_indptr", check_indptr(q_indptr)) if q_indptr else ("q", q.shape[0])
    if batch != layout.batch:
        raise ValueError(f"{name} has a batch of {batch} requests, but layout has {layout.batch}.")


def _check_requests(q: Facts, q_indptr: Facts | None, layout: Addressing, pool: Pool) -> None:
    layout.tensors[0]._replace(name=f"layout's {layout.tensors[0].name}").expect_beside(q)
    if q_indptr:
        if layout.kind == "sparse":
            raise ValueError(
                "q_indptr does not go with Sparse. Leave it out, and give indices as [tokens, k]."
            )
        if q.ndim != 3:
            raise q.wrong_shape(f"[tokens, heads, {pool.widths.total}] with q_indptr")
        q_indptr.expect_beside(q)
    _check_batch(q, q_indptr, layout)
    if layout.kind == "sparse" and layout.indices:
        q_len = q.shape[1] if q.ndim == 4 else 1
        if math.prod(layout.indices.shape[1:-1]) != q_len:
            raise layout.indices.wrong_shape(f"({q.shape[0]}, {q_len}, k), a list for each query in q")


def check_spec(pool: Pool, layout: Addressing, tensors: Tensors, flags: tuple[bool, ...]) -> Spec:
    """Its verdict must follow from the pool, the flags and the forms of the rest."""
    for name, flag in zip(FLAGS, flags, strict=True):
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; expected True or False.")
    q, q_rope, q_indptr, out = tensors["q"], *map(tensors.get, ("q_rope", "q_indptr", "out"))
    _check_query(q, q_rope, tensors.get("q_scale"), addressable(pool))
    _check_requests(q, q_indptr, layout, pool)
    out_dtype = result_dtype(q.dtype, pool.format)
    if out:
        out.expect_shape((*q.shape[:-1], pool.widths.latent))
        out.expect_dtype([out_dtype])
        out.expect_beside(q)
        out.expect_dense_rows()
    options = {*tensors, *(name for name, flag in zip(FLAGS, flags, strict=True) if flag)} - {"q", "out"}
    return Spec(
        pool=pool,
        kind=layout.kind,
        mode=layout.mode,
        index_dtype=layout.indices.dtype if layout.indices else None,
        heads=q.shape[-2],
        q_len=0 if q_indptr else q.shape[1] if q.ndim == 4 else 1,
        q_dtype=q.dtype,
        out_dtype=out_dtype,
        options=frozenset(options),
        unaligned=tuple(facts for facts in (q, q_rope, out) if facts and not facts.aligned),
    )


def _row_strides(strides: tuple[int, ...], packed: bool) -> RowStrides:
    if len(strides) == 4:
        return strides[0], strides[1], strides[2]
    return (0, strides[0], strides[1]) if packed else (strides[0], 0, strides[1])


def check_sizes(spec: Spec, layout: Addressing, tensors: Tensors) -> Sizes:
    """For a call whose forms have passed. An engine's every step comes through here, so keep it short."""
    q, q_indptr = tensors["q"], tensors.get("q_indptr")
    packed, batch = q_indptr is not None, q.shape[0]
    queries = batch if packed else batch * spec.q_len
    q.expect_at_most(queries * spec.heads, "rows")
    _check_batch(q, q_indptr, layout)
    q_strides = rope_strides = _row_strides(q.strides, packed)
    if q_rope := tensors.get("q_rope"):
        q_rope.expect_shape((batch, *q_rope.shape[1:]))
        rope_strides = _row_strides(q_rope.strides, packed)
    if (q_scale := tensors.get("q_scale")) and q_scale.shape not in ((), (1,)):
        raise q_scale.wrong_shape("() or (1,)")
    if out := tensors.get("out"):
        out.expect_shape((batch, *out.shape[1:]))
        out.expect_writable()
        out_strides = _row_strides(out.strides, packed)
    else:
        row = spec.pool.widths.latent * spec.out_dtype.itemsize
        out_strides = row * spec.heads * spec.q_len, row * spec.heads, row
    requests = (queries if spec.mode == "slots" else layout.batch) or 1
    return Sizes(layout, requests, queries, q_strides, rope_strides, out_strides, q_indptr)
