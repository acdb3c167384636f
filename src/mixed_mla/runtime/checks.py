"""The checks of `decode` and `append`. All run once for each form of call, a few at each new batch size."""

import math
import numbers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends.contract import Call, Extra, RowStrides, Sizes, Spec
from ..cache import KVCache, Pool, addressable
from ..data.facts import INDEX_DTYPES, MAX_COUNT, Facts
from ..formats import Format, Widths
from ..layouts import Addressing, Layout, check_indptr
from .signature import FLAGS, TENSORS, Signature, facts_of, signature_of

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8_QUERIES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LARGEST_SCALE = 3e38  # of the softmax: kernels take it as a float32

Values = Tensor | tuple[Tensor, Tensor] | list[Tensor]  # as wide as a token, or a (latent, rotary) pair
New = tuple[Values, Tensor]  # the tokens to append, and their slots
Tokens = tuple[Tensor, Tensor | None, Tensor]  # the same, with a pair's parts side by side
Q, Q_ROPE, Q_INDPTR, SINKS, MASK, OUT = map(
    TENSORS.index, ("q", "q_rope", "q_indptr", "sinks", "mask", "out")
)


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


def checked_extra(extra: Extra) -> Extra:
    if isinstance(extra, tuple | list) and len(extra) == 2:
        cache, layout = extra
        if isinstance(cache, KVCache) and isinstance(layout, Layout):
            return cache, layout
    raise TypeError(f"extra is a {type(extra).__name__}; expected a (KVCache, layout) pair.")


def checked_new(new: New) -> Tokens:
    if not isinstance(new, tuple | list) or len(new) != 2:
        raise TypeError(f"new is a {type(new).__name__}; expected a (kv, slots) pair.")
    kv, slots = new
    if not isinstance(slots, Tensor):
        raise TypeError(f"new's slots is a {type(slots).__name__}; expected a torch.Tensor.")
    latent, rotary = unpair("new's kv", kv)
    return latent, rotary, slots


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


def check_slots(slots: Tensor, pool: Pool) -> Facts:
    facts = Facts.of("slots", slots)
    facts.expect_dtype(INDEX_DTYPES)
    facts.expect_beside(addressable(pool).data._replace(name="cache"))
    facts.expect_at_most(slots.numel(), "entries")
    return facts


def check_append(pool: Pool, kv: Tensor, kv_rope: Tensor | None, slots: Tensor | None) -> None:
    facts = Facts.of("kv", kv)
    check_width(facts, None if kv_rope is None else Facts.of("kv's rotary part", kv_rope), pool.widths)
    facts.expect_dtype(FLOATS)
    facts.expect_beside(pool.data._replace(name="cache"))
    for written in pool.token_tensors:
        written.expect_writable()
    if slots is not None and check_slots(slots, pool).shape != facts.shape[:-1]:
        raise Facts.of("slots", slots).wrong_shape(f"{facts.shape[:-1]}, one for each token of kv")


def in_argument(name: str, error: Exception) -> Exception:
    """The same error, of a part of that argument."""
    return type(error)(f"In {name}: {error}")


def result_dtype(q_dtype: torch.dtype, format: Format) -> torch.dtype:
    return format.queries[0] if q_dtype in FP8_QUERIES else q_dtype


def _check_query(q: Facts, q_rope: Facts | None, q_scale: Facts | None, pool: Pool) -> None:
    if q.ndim not in (3, 4) or q.shape[-2] == 0:
        width = pool.widths.total
        raise q.wrong_shape(f"[batch, heads, {width}] or [batch, q_len, heads, {width}], with a head or more")
    check_width(q, q_rope, pool.widths)
    q.expect_at_most(math.prod(q.shape[:-1]), "rows")
    q.expect_beside(pool.data._replace(name="cache"))
    q.expect_dtype(pool.format.queries + FP8_QUERIES, f" with a cache in format {pool.format.name!r}")
    if (q.dtype in FP8_QUERIES) != (q_scale is not None):
        raise ValueError(f"q has dtype {q.dtype}: q_scale goes with an fp8 q, always and only.")
    if q_scale:
        q_scale.expect_dtype([torch.float32])
        q_scale.expect_beside(q)
        if q_scale.shape not in ((), (1,)):
            raise q_scale.wrong_shape("() or (1,)")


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
    name, batch = ("q_indptr", check_indptr(q_indptr)) if q_indptr else ("q", q.shape[0])
    if batch != layout.batch:
        raise ValueError(f"{name} has a batch of {batch} requests, but layout has {layout.batch}.")
    if layout.kind == "sparse" and layout.indices:
        q_len = q.shape[1] if q.ndim == 4 else 1
        if math.prod(layout.indices.shape[1:-1]) != q_len:
            raise layout.indices.wrong_shape(f"({q.shape[0]}, {q_len}, k), a list for each query in q")


def _check_sinks(sinks: Facts, q: Facts) -> None:
    sinks.expect_dtype([torch.float32])
    sinks.expect_beside(q)
    if sinks.shape != q.shape[-2:-1]:
        raise sinks.wrong_shape(f"({q.shape[-2]},), one for each head")
    sinks.expect_dense_rows()


def _check_mask(mask: Facts, q: Facts, packed: bool, layout: Addressing) -> None:
    if packed:
        raise ValueError("mask does not go with q_indptr. Give q as [batch, q_len, heads, width].")
    if layout.kind == "sparse":
        raise ValueError("mask does not go with Sparse, whose lists say all that each query sees.")
    mask.expect_dtype([torch.bool])
    mask.expect_beside(q)
    q_len = q.shape[1] if q.ndim == 4 else 1
    if mask.shape != (q.shape[0], q_len, q_len):
        raise mask.wrong_shape(f"{(q.shape[0], q_len, q_len)}: [batch, q_len, q_len]")


def over_extra(call: Call) -> Call:
    """The same queries over the second cache alone, all of which they see."""
    assert call.extra
    cache, layout = call.extra
    return replace(
        call,
        cache=cache,
        layout=layout,
        causal=False,
        return_lse=True,
        sinks=None,
        mask=None,
        extra=None,
        out=None,
    )


def _check_extra(call: Call, pool: Pool, out_dtype: torch.dtype) -> Spec:
    far = over_extra(call)
    if (widths := far.cache._pool.widths) != pool.widths:
        raise ValueError(
            "extra's tokens have {} latent and {} rotary values, but cache's have {} and {}.".format(
                *widths, *pool.widths
            )
        )
    try:
        spec = check(far, signature_of(far))
    except (TypeError, ValueError) as error:
        raise in_argument("extra", error) from None
    if spec.out_dtype != out_dtype:
        raise TypeError(f"An fp8 q gives {spec.out_dtype} over extra's cache, but {out_dtype} over cache.")
    return spec


def check(call: Call, signature: Signature) -> Spec:
    """Every check. One that the first axis or an outer stride can fail must stand in `sizes_of` too."""
    pool, layout, tensors = call.cache._pool, call.layout._addressing, facts_of(signature)
    flags = {name: getattr(call, name) for name in FLAGS}
    for name, flag in flags.items():
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; expected True or False.")
    q, q_rope, q_indptr, out = tensors["q"], *map(tensors.get, ("q_rope", "q_indptr", "out"))
    _check_query(q, q_rope, tensors.get("q_scale"), addressable(pool))
    _check_requests(q, q_indptr, layout, pool)
    if sinks := tensors.get("sinks"):
        _check_sinks(sinks, q)
    if mask := tensors.get("mask"):
        _check_mask(mask, q, q_indptr is not None, layout)
    out_dtype = result_dtype(q.dtype, pool.format)
    if out:
        out.expect_shape((*q.shape[:-1], pool.widths.latent))
        out.expect_dtype([out_dtype])
        out.expect_beside(q)
        out.expect_dense_rows()
        out.expect_writable()
    options = {*tensors, *(name for name, flag in flags.items() if flag)} - {"q", "out"}
    if not options >= {"sinks", "return_lse"}:
        options.discard("lse_without_sinks")  # it is met already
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
        extra=call.extra and _check_extra(call, pool, out_dtype),
    )


def _row_strides(tensor: tuple[Any, ...], packed: bool) -> RowStrides:
    strides, size = tensor[1], tensor[2].itemsize
    outer, head = strides[0] * size, strides[-2] * size
    if len(strides) == 4:
        return outer, strides[1] * size, head
    return (0, outer, head) if packed else (outer, 0, head)


def sizes_of(call: Call, signature: Signature, spec: Spec) -> Sizes:
    """For a call whose form has passed `check`. Each new batch size comes through here, so keep it short."""
    raws: Any = signature[1]
    q, q_rope, out, packed = raws[Q], raws[Q_ROPE], raws[OUT], raws[Q_INDPTR] is not None
    sinks, mask = raws[SINKS], raws[MASK]
    first, batch, q_indptr = (
        q[0][0],
        call.layout._addressing.batch,
        Facts.optional("q_indptr", raws[Q_INDPTR]),
    )
    queries = first if packed else first * spec.q_len
    if (
        batch != (q_indptr.shape[0] - 1 if q_indptr else first)
        or queries * spec.heads > MAX_COUNT
        or (q_rope and q_rope[0][0] != first)
        or (sinks and sinks[0][0] != spec.heads)
        or (mask and mask[0][0] != first)
        or (out and (out[0][0] != first or not call.out.is_contiguous()))  # type: ignore[union-attr]
    ):
        check(call, signature)
    q_strides, row = _row_strides(q, packed), spec.pool.widths.latent * spec.out_dtype.itemsize
    return Sizes(
        (queries if spec.mode == "slots" else batch) or 1,
        queries,
        q_strides,
        _row_strides(q_rope, packed) if q_rope else q_strides,
        _row_strides(out, packed) if out else (row * spec.heads * spec.q_len, row * spec.heads, row),
        q_indptr,
        mask[1] if mask else (0, 0, 0),
    )
