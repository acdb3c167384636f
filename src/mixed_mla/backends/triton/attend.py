"""The first launch: a program's walk along its share of the line."""

import triton
import triton.language as tl

from .arguments import Crews, Options, Sizes, Tensors, quotient, uniform
from .empties import fill_empty, skip_empty
from .loop import normalise, sum_stretch, unit_of
from .partials import finish
from .records import clear_record
from .rows import split_of
from .schedule import SURVEY, choose_crews, find_share, read_request, tiles_of
from .stretches import carry_over, own_carry


@triton.jit
def set_out(t: Tensors, s: Sizes, C: tl.constexpr) -> tl.tuple:
    """The crews, this program's worker and its first row in a pass, and then where `find_share` puts it."""
    clear_record(t, C)
    numbers = tl.arange(0, SURVEY)
    crews = choose_crews(t, s, numbers, C) if C.uneven else s.planned
    worker = quotient(tl.program_id(0), crews.size)
    own_row = (tl.program_id(0) - worker * crews.size.value) * C.rows
    share, at, number, end, busy = find_share(t, s, crews, worker, numbers, C)
    return crews, worker, own_row, share, at, number, end, busy


@triton.jit
def next_pass(
    t: Tensors, s: Sizes, crews: Crews, at: tl.tensor, number: tl.tensor,
    row: tl.tensor, rows: tl.tensor, tiles: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Its place, request and first row. `rows` were left before this pass."""
    if rows > 0:
        at += 1 + tiles
        more = rows > crews.size.value * C.rows
        row, number = tl.where(more, row + crews.size.value * C.rows, 0), tl.where(more, number, number + 1)
    else:
        number = uniform(skip_empty(t, s, crews, number, C), C)
    return at, number, row


@triton.jit
def leave_if(finished: tl.tensor) -> None:
    """Triton cannot return from a loop, and a jump over the code for empty requests misses the cache."""
    text: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; @p exit;} // $0"
    tl.inline_asm_elementwise(text, "=r,r", [finished.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def attend(t: Tensors, s: Sizes, softmax_scale: tl.float32, o: Options, C: tl.constexpr) -> None:
    crews, worker, own_row, share, at, number, end, busy = set_out(t, s, C)
    row = worker * 0  # the first of the next pass
    done = worker * 0  # tokens, in the split's earlier stretches
    # What Triton would hoist out of this loop would spill.
    while tl.condition((number < end) & (at < (worker + 1) * share), disable_licm=True):
        request = read_request(t, s, number, C)
        rows, tiles = (
            tl.where(request.length > 0, request.q_len * s.heads.value - row, 0),
            tiles_of(request, C),
        )
        first, last = (at // share).to(tl.int32), ((at + tiles - 1) // share).to(tl.int32)
        pauses = done < 0
        if (own_row < rows) & (first <= worker) & (worker <= last):
            before = worker * share - at  # tiles
            start = (tl.maximum(before, 0) * C.tokens).to(tl.int32) + done
            stop = tl.where(worker == last, request.length, ((before + share) * C.tokens).to(tl.int32))
            pauses, stop = stop - start > s.stretch, tl.minimum(stop, start + s.stretch)
            split = split_of(request, row + own_row, rows - own_row, last - first + 1, worker - first, C)
            unit = unit_of(t, C)
            sums, peak, total = sum_stretch(t, s, o, request, split, start, stop, softmax_scale, unit, C)
            if (done > 0) | pauses:
                sums, peak, total = carry_over(own_carry(t, C), sums, peak, total, done > 0, C)
            if not pauses:
                factor, lse = normalise(o, s, split, tl.arange(0, C.rows), peak, total, unit, C)
                finish(t, s, split, crews.size.value, sums, factor, lse, C)
        done = tl.where(pauses, done + s.stretch, 0)
        if not pauses:
            if not C.amd and not C.tall:
                leave_if((number + 1 == end) & (rows <= crews.size.value * C.rows) & (busy == s.requests))
            at, number, row = next_pass(t, s, crews, at, number, row, rows, tiles, C)
    if busy < s.requests:
        fill_empty(t, s, o, crews, worker, own_row, C)
