"""Where a span's tokens are. No load is masked: one past the end reads the last token, and gets no weight.

Where each token is looked up, lane n works out the address of token n, and the others ask it. Triton keeps
a scalar in every lane, so such values are scalars to it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import Sizes, SlotStrides, Tensors, pointer, quotient, uniform
from ..triton.schedule import MAX_LENGTH, Request, load_index
from .shapes import SPAN, THREADS, WAVES


class Tokens(NamedTuple):
    """Those of a split, from `start` up to `stop`."""

    first: Any  # the request's first slot, or the address of its first page's id
    start: Any
    stop: Any


@tl.core.extern
def intrinsic(name: str, x: gl.tensor, y: gl.tensor, _semantic: object = None) -> gl.tensor:
    symbols = {(gl.int32, gl.int32): (f"llvm.amdgcn.{tl.core._unwrap_if_constexpr(name)}", gl.int32)}
    return tl.core.extern_elementwise("", "", [x, y], symbols, is_pure=True, _semantic=_semantic)


@gluon.jit
def tokens_of(
    t: Tensors, s: Sizes, request: Request, start: gl.tensor, stop: gl.tensor, C: gl.constexpr
) -> Tokens:
    first = request.first
    if C.mode == "pages":
        first = t.indices + request.entry.to(gl.int64) * s.lists.outer + first.to(gl.int64) * s.list_step
    return Tokens(uniform(first, C), uniform(start, C) & (MAX_LENGTH - C.tokens), uniform(stop, C))


@gluon.jit
def _position(own: Tokens, span: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if C.runs:
        position = gl.minimum(span, (own.stop - 1) & -SPAN)
    else:
        lane = intrinsic("mbcnt.hi", -1, intrinsic("mbcnt.lo", -1, 0))
        position = gl.minimum(span + lane, own.stop - 1)
    return position


@gluon.jit
def find_page(s: Sizes, own: Tokens, span: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Of the span from token `span`. Of an int64 id it takes the low half."""
    if C.mode == "pages":
        entry = quotient(_position(own, span, C), s.page_size)
        page = gl.load(pointer(own.first + entry.to(gl.uint32).to(gl.int64) * s.list_step, gl.uint32))
    else:
        page = span * 0
    return page


@gluon.jit
def inside(s: Sizes, page: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """What `find_page` gave, or the cache's last if that is outside it. This is where its load is awaited."""
    if C.mode == "pages":
        page = gl.minimum(uniform(page, C) if C.runs else page, (s.pages - 1).to(gl.uint32))
    return page


@gluon.jit
def _times(count: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """Both fit 32 bits."""
    return count.to(gl.uint32).to(gl.int64) * stride.to(gl.uint32).to(gl.int64)


@gluon.jit
def addresses_of(
    base: gl.tensor, strides: SlotStrides, s: Sizes, own: Tokens, span: gl.tensor, page: gl.tensor,
    numbers: gl.tensor, columns: gl.tensor, SIZE: gl.constexpr, EACH: gl.constexpr,
    WHOLE: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Of those columns, all below SIZE, of those tokens of a span. A lane takes EACH bytes at once.

    They are a run's pointer and 32-bit offsets, or else the cache's pointer and whole pointers. WHOLE if no
    token is past the end.
    """
    position, start = span if WHOLE and C.runs else _position(own, span, C), base
    if C.mode == "pages":
        in_page = position - quotient(position, s.page_size) * s.page_size.value
    if C.runs:
        if C.mode == "pages":
            start += _times(page, strides.page) + _times(in_page, strides.slot)
        else:
            start += (own.first.to(gl.int64) + position.to(gl.int64)) * strides.slot
        step = strides.slot.to(gl.int32)
        cells = numbers[:, None] * step + columns[None, :]
        if not WHOLE:
            cells = gl.minimum(cells, gl.minimum(own.stop - 1 - position, SPAN) * step + (SIZE - EACH))
    else:
        page_step, step = [(x.to(gl.uint32) // EACH).to(gl.int32) for x in strides]
        rows = intrinsic("ds.bpermute", 4 * numbers, page.to(gl.int32) * page_step + in_page * step)
        units = rows[:, None] + (columns // EACH)[None, :]
        cells = (base + units.to(gl.uint32).to(gl.int64) * EACH).to(gl.pointer_type(gl.uint8))
    return pointer(start, gl.uint8, True), gl.max_contiguous(gl.multiple_of(cells, [1, EACH]), [1, EACH])


@gluon.jit
def has_bad_page(s: Sizes, own: Tokens) -> gl.tensor:
    """Whether `inside` has replaced any."""
    numbers = gl.arange(0, THREADS, gl.BlockedLayout([1], [64], [WAVES], [0]))
    last, top = quotient(own.stop - 1, s.page_size), numbers.to(gl.uint32) * 0
    for entry in range(quotient(own.start, s.page_size), last + 1, THREADS):
        at = own.first + gl.minimum(entry + numbers, last).to(gl.int64) * s.list_step
        top = gl.maximum(top, load_index(at, s.lists, last * 0, last * 0).to(gl.uint32))
    return gl.max(top, 0) >= s.pages.to(gl.uint32)
