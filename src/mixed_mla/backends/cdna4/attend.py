"""The kernel: each program takes its splits in turn, by the Triton back end's schedule."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import Sizes, Tensors, quotient, uniform
from ..triton.rows import Split
from ..triton.schedule import SURVEY, Request, find_share, read_request, tiles_of
from ..triton.shapes import ROWS
from .loop import attend_split
from .merging import deliver
from .operands import sums_layout
from .places import tokens_of
from .shapes import LATENT, WAVES

DIES = gl.constexpr(8)  # programs are dealt to them in turn, and each has an L2 of its own


@gluon.jit
def place_in_crew(s: Sizes, C: gl.constexpr) -> gl.tuple:
    """This program's worker, and its number there. A crew reads the same tokens, so it shares a die."""
    block = quotient(gl.program_id(0) // DIES, s.planned.size) * DIES
    index, width = (
        gl.program_id(0) - block * s.planned.size.value,
        gl.minimum(s.planned.workers - block, DIES),
    )
    return uniform(block + index % width, C), uniform(index // width, C)


@gluon.jit
def attend_cdna4(
    t: Tensors, s: Sizes, softmax_scale: gl.float32, counters: gl.int64, C: gl.constexpr
) -> None:
    worker, member = place_in_crew(s, C)
    numbers = gl.arange(0, SURVEY, gl.BlockedLayout([1], [64], [WAVES], [0]))
    share, at, number, end, _ = find_share(t, s, s.planned, worker, numbers, C)
    row = worker * 0  # the first of the next pass
    while tl.condition((number < end) & (at < (worker + 1) * share), disable_licm=True):
        request = read_request(t, s, number, C)
        request = Request(*[uniform(x, C) for x in request])
        rows, tiles = request.q_len * s.heads.value - row, tiles_of(request, C)
        first, last = [uniform((x // share).to(gl.int32), C) for x in (at, at + tiles - 1)]
        if (member * ROWS < rows) & (first <= worker) & (worker <= last):
            before = worker * share - at  # tiles
            start = (gl.maximum(before, 0) * C.tokens).to(gl.int32)
            stop = gl.where(worker == last, request.length, ((before + share) * C.tokens).to(gl.int32))
            split = Split(
                workers=last - first + 1,
                rank=worker - first,
                entry=request.entry,
                first_query=request.first_query,
                first_row=row + member * ROWS,
                rows=gl.minimum(rows - member * ROWS, ROWS),
            )
            nothing = gl.where(request.bad, float("nan"), 0.0)
            result = gl.zeros([ROWS, LATENT], gl.float32, sums_layout()) + nothing
            lse = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, sums_layout())) + nothing
            if stop > 0:
                own = tokens_of(t, s, request, start, stop, C)
                result, lse = attend_split(t, s, request, split, own, softmax_scale, C)
            deliver(t, s, split, first * s.planned.size.value + member, counters, result, lse, C)
        at += gl.where(rows > 0, 1 + tiles, 0)
        more = rows > s.planned.size.value * ROWS
        row, number = gl.where(more, row + s.planned.size.value * ROWS, 0), gl.where(more, number, number + 1)
