"""The two launches under batch invariance.

A request is cut into pieces whose size follows from its length alone. Each has a softmax and sums of its own,
and they are folded from first to last. A worker that has the whole request folds as it goes. A request that
would hold the others up is spread instead: a piece goes to the worker in whose share it starts, and is kept
in a berth of scratch memory for `fold`. Requests get berths in the order of the line, while those last.

Both ways do the same float32 arithmetic, so the compiler must fuse none of it.
"""

import triton
import triton.language as tl

from .arguments import Crews, Options, Sizes, Tensors, pointer
from .attend import next_pass, set_out
from .empties import fill_empty
from .loop import normalise, sum_stretch, unit_of
from .partials import NO_PEAK
from .planes import column_of
from .records import read_record, write_record
from .rows import row_offset, split_of, store_lse, store_sums
from .schedule import SURVEY, passes_of, read_request, read_requests, tiles_of
from .scratch import PIECES_PER_ROOM, room_of
from .stretches import carry_over, own_carry, weigh, weighed_sum

LEAST_PIECE = tl.constexpr(2048)  # tokens: each piece pays for a query and a carry
MOST_PIECES = tl.constexpr(64)  # unless one would be longer than a stretch
FOLD_DEPTH = tl.constexpr(8)  # pieces whose loads are in flight together


@triton.jit
def cut(s: Sizes, tiles: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The tiles in a piece, the count of pieces, and whether spreading them would end the launch sooner."""
    size = tl.minimum(tl.maximum(tl.cdiv(tiles, MOST_PIECES), LEAST_PIECE // C.tokens), s.stretch // C.tokens)
    return size, tl.cdiv(tiles, size), tiles > share + size


@triton.jit
def berths_before(
    t: Tensors, s: Sizes, crews: Crews, number: tl.tensor, share: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """As many as the earlier requests ask for."""
    numbers, berths = tl.arange(0, SURVEY), share * 0
    for block in range(number // SURVEY + tl.minimum(number % SURVEY, 1)):
        base = block * SURVEY
        requests = read_requests(t, s, base, numbers, C)
        _, pieces, long = cut(s, tiles_of(requests, C), share, C)
        berths += tl.sum(
            tl.where(long & (numbers < number - base), passes_of(s, crews, requests, C) * pieces, 0)
        )
    return berths


@triton.jit
def berth_of(t: Tensors, berth: tl.tensor, crew: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """This program's part of it, which lies in the room of one with the same place in its crew."""
    program = berth // PIECES_PER_ROOM * crew + tl.program_id(0) % crew
    return room_of(t, program, C) + C.room.parts_at + berth % PIECES_PER_ROOM * C.room.carry_bytes


@triton.jit
def attend_pieces(t: Tensors, s: Sizes, softmax_scale: tl.float32, o: Options, C: tl.constexpr) -> None:
    crews, worker, own_row, share, at, number, end, busy = set_out(t, s, C)
    berths = berths_before(t, s, crews, tl.where(number < end, number, 0), share, C)
    row = worker * 0  # the first of the next pass
    done = worker * 0  # this worker's pieces of that pass
    while tl.condition((number < end) & (at < (worker + 1) * share), disable_licm=True):
        request = read_request(t, s, number, C)
        rows, tiles = (
            tl.where(request.length > 0, request.q_len * s.heads.value - row, 0),
            tiles_of(request, C),
        )
        size, pieces, long = cut(s, tiles, share, C)
        spread = long & (berths + pieces <= PIECES_PER_ROOM * crews.workers)
        before = worker * share - at  # tiles
        piece, beyond = done, tl.where(before <= 0, pieces, 0)
        if spread:
            piece += tl.cdiv(tl.minimum(tl.maximum(before, 0), tiles).to(tl.int32), size)
            beyond = tl.cdiv(tl.minimum(before + share, tiles).to(tl.int32), size)
        pauses = (own_row < rows) & (piece + 1 < beyond)
        if (own_row < rows) & (piece < beyond):
            start = piece * size * C.tokens
            stop = tl.minimum(start + size * C.tokens, request.length)
            split, unit = split_of(request, row + own_row, rows - own_row, pieces, 0, C), unit_of(t, C)
            sums, peak, total = sum_stretch(t, s, o, request, split, start, stop, softmax_scale, unit, C)
            if pieces > 1:
                berth = berth_of(t, berths.to(tl.int32) + piece, crews.size.value, C)
                carry = tl.where(spread, berth, own_carry(t, C))
                sums, peak, total = carry_over(carry, sums, peak, total, (piece > 0) & ~spread, C)
            if spread:
                if piece == 0:  # once in a launch at most, since the request outlasts this worker's share
                    write_record(t, split, crews.size.value, berths.to(tl.int32), C)
            elif not pauses:
                own = tl.arange(0, C.rows)
                factor, lse = normalise(o, s, split, own, peak, total, unit, C)
                store_lse(t, s, split, own, lse, own < split.rows)
                store_sums(t.out + row_offset(s, s.out, split, own), sums, factor, own < split.rows, C)
        done = tl.where(pauses, done + 1, 0)
        if not pauses:
            berths += tl.where(long & (rows > 0), pieces, 0)
            at, number, row = next_pass(t, s, crews, at, number, row, rows, tiles, C)
    if busy < s.requests:
        fill_empty(t, s, o, crews, worker, own_row, C)


@triton.jit
def columns_of_carry(C: tl.constexpr) -> tl.tensor:
    """The result's column for each of a carry's, where each group has one plane after another."""
    kept = tl.arange(0, C.latent)
    PLANE: tl.constexpr = C.group_width // C.decoder.planes
    inside = kept % C.group_width
    column = kept - inside + column_of(inside % PLANE, inside // PLANE, C.decoder.planes, C.decoder.run)
    return tl.where(kept < C.groups * C.group_width, column, kept)


@triton.jit
def fold(t: Tensors, s: Sizes, o: Options, C: tl.constexpr) -> None:
    """A program takes one row of a spread request."""
    split, crew, first_berth = read_record(t, C)
    pieces, row = split.workers, tl.program_id(1)
    if (pieces > 0) & (row < split.rows):
        peak, total = tl.full([], NO_PEAK, tl.float32), tl.full([], 0.0, tl.float32)
        sums = tl.zeros([C.latent], tl.float32)
        for base in range(0, pieces, FOLD_DEPTH):
            for i in tl.static_range(FOLD_DEPTH):
                real = base + i < pieces
                kept = pointer(berth_of(t, first_berth + base + i, crew, C), tl.float32, True)
                peaks = kept + C.rows * C.latent + row
                peak, old, new = weigh(peak, tl.load(peaks, real, NO_PEAK))
                total = weighed_sum(total, old, tl.load(peaks + C.rows, real, 0.0), new)
                later = tl.load(kept + row * C.latent + tl.arange(0, C.latent), real, 0.0)
                sums = weighed_sum(sums, old, later, new)
        factor, lse = normalise(o, s, split, row, peak, total, unit_of(t, C), C)
        out = pointer(t.out + row_offset(s, s.out, split, row), C.result.cell)
        tl.store(out + columns_of_carry(C), (sums * factor).to(C.result.cell))
        store_lse(t, s, split, row, lse, row >= 0)
