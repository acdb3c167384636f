"""A program's splits, each a running softmax over tiles."""

import triton
import triton.language as tl

from .arguments import Options, Sizes, Tensors, pointer, quotient
from .masks import hide_unseen, seen_by_all
from .partials import NO_PEAK, clear_partial, finish
from .rows import LOG2_E, Split, load_query
from .schedule import SURVEY, Request, find_share, read_request, tiles_of
from .shapes import ROWS
from .sinks import add_sinks
from .steps import accumulate, no_sums, scores_of, update_softmax
from .stretches import carry_over
from .tiles import factors_of, load_tile, look_up, place_of


@triton.jit
def attend_stretch(
    t: Tensors, s: Sizes, o: Options, request: Request, split: Split, start: tl.tensor, stop: tl.tensor,
    resumes: tl.tensor, pauses: tl.tensor, softmax_scale: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """From token `start` up to `stop`. The split has more before if it resumes, and after if it pauses."""
    ids = look_up(t, s, request, start, stop, C)
    unit = 1.0 if C.format.scaled_products else C.decoder.unit  # a tile's scales have it already
    if C.format.one_scale:
        unit *= tl.load(pointer(t.scales, tl.float32))
    q_unit = tl.load(pointer(t.q_scale, tl.float32), t.q_scale != 0, 1.0)
    query, gain = load_query(t, s, split, C)
    gain *= softmax_scale * LOG2_E * unit * q_unit
    seen = seen_by_all(s, request, C)

    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    mass = tl.zeros([ROWS, C.tokens], tl.float32)  # summed over tokens once, after the loop
    sums = no_sums(C)
    # Ids, and scales of a byte, go a tile ahead: Triton would give up a stage for the ids, and wait for the
    # scales.
    factors: tl.tuple = 0, 0  # for the latent part and for the rotary one
    if C.format.scales_ahead:
        tops = C.format.load_scales(t, s, place_of(s, ids, start, stop, C), C)
        factors = factors_of(tops, C)

    for first in range(start, stop, C.tokens):
        place = place_of(s, ids, first, stop, C)
        ids = look_up(t, s, request, first + C.tokens, stop, C)
        if C.format.scales_ahead:
            ahead = C.format.load_scales(t, s, place_of(s, ids, first + C.tokens, stop, C), C)

        tile = load_tile(t, s, place, factors, C)
        scores, largest = scores_of(t, s, query, tile, place, factors, C)
        scores = hide_unseen(o, s, split, scores * gain[:, None], place, first, stop, seen, C)
        peak, mass, decay, weights = update_softmax(peak, mass, scores, largest, C)
        sums = accumulate(sums, decay, weights, tile, C)

        if C.format.scales_ahead:
            factors = factors_of(ahead, C)
        if C.format.scaled_operands:
            tops = [tl.maximum(tops[part], ahead[part]) for part in C.part_numbers]

    bad = request.bad
    if C.format.scaled_operands:
        top = tl.maximum(tl.max(tops[0]), tl.max(tops[1])) if C.rotary else tl.max(tops[0])
        bad |= top > C.format.largest_scale  # as a NaN's code is
    total = tl.where(bad, float("nan"), tl.sum(mass, 1))
    if resumes | pauses:
        sums, peak, total = carry_over(t, sums, peak, total, resumes, C)
    if not pauses:
        if C.sinks:
            peak, total, decay_by_sinks = add_sinks(o, s, split, peak, total)
        factor = tl.where(total == 0, 0.0, unit / C.headroom / total)
        if C.sinks:
            factor *= decay_by_sinks
        finish(t, s, split, sums, factor, peak + tl.log2(total), C)


@triton.jit
def attend(t: Tensors, s: Sizes, softmax_scale: tl.float32, o: Options, C: tl.constexpr) -> None:
    clear_partial(t, C)
    worker = quotient(tl.program_id(0), s.crew)
    own_row = (tl.program_id(0) - worker * s.crew.value) * ROWS
    share, at, number, end = find_share(t, s, worker, tl.arange(0, SURVEY), C)
    row = worker * 0  # the first of the next pass
    done = worker * 0  # tokens, in the split's earlier stretches
    # What Triton would hoist out of this loop would spill.
    while tl.condition((number < end) & (at < (worker + 1) * share), disable_licm=True):
        request = read_request(t, s, number, C)
        rows, tiles = request.q_len * s.heads.value - row, tiles_of(request, C)
        first = (at // share).to(tl.int32)
        last = tl.where(s.invariant != 0, first, ((at + tiles - 1) // share).to(tl.int32))
        pauses = done < 0
        if (own_row < rows) & (first <= worker) & (worker <= last):
            before = worker * share - at  # tiles
            start = (tl.maximum(before, 0) * C.tokens).to(tl.int32) + done
            stop = tl.where(worker == last, request.length, ((before + share) * C.tokens).to(tl.int32))
            pauses, stop = stop - start > s.stretch, tl.minimum(stop, start + s.stretch)
            split = Split(
                workers=last - first + 1,
                rank=worker - first,
                entry=request.entry,
                first_query=request.first_query,
                first_row=row + own_row,
                rows=tl.minimum(rows - own_row, ROWS),
            )
            attend_stretch(t, s, o, request, split, start, stop, done > 0, pauses, softmax_scale, C)
        done = tl.where(pauses, done + s.stretch, 0)
        if not pauses:
            at += tl.where(rows > 0, 1 + tiles, 0)
            more = rows > s.crew.value * ROWS
            row, number = tl.where(more, row + s.crew.value * ROWS, 0), tl.where(more, number, number + 1)
