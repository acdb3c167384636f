"""The kernel of the public `merge`. A program takes a row."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import pointer
from .partials import NO_PEAK

COLUMNS = tl.constexpr(512)


class Parts(NamedTuple):
    outs: tl.int64
    lses: tl.int64
    out: tl.int64
    lse: tl.int64
    parts: tl.int64
    rows: tl.int64
    width: tl.int64


class Values(NamedTuple):
    dtype: tl.dtype


@triton.jit
def load_lse(at: tl.tensor) -> tl.tensor:
    """FlashMLA marks an empty part with +inf."""
    lse = tl.load(at)
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def merge(a: Parts, C: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    lses = pointer(a.lses, tl.float32) + row
    peak, total = tl.full([], NO_PEAK, tl.float32), 0.0
    for part in range(a.parts):
        peak = tl.maximum(peak, load_lse(lses + part * a.rows))
    for part in range(a.parts):
        total += tl.exp(load_lse(lses + part * a.rows) - peak)
    tl.store(pointer(a.lse, tl.float32) + row, peak + tl.log(total))

    for first in range(0, a.width, COLUMNS):
        columns, sums = first + tl.arange(0, COLUMNS), tl.zeros([COLUMNS], tl.float32)
        for part in range(a.parts):
            lse = load_lse(lses + part * a.rows)
            if lse != float("-inf"):
                values = pointer(a.outs, C.dtype) + (part * a.rows + row) * a.width + columns
                sums += tl.exp(lse - peak) / total * tl.load(values, columns < a.width, 0.0).to(tl.float32)
        tl.store(pointer(a.out, C.dtype) + row * a.width + columns, sums.to(C.dtype), columns < a.width)
