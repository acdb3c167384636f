"""A program's splits, each a running softmax over tiles."""

import triton
import triton.language as tl

from .arguments import Sizes, Tensors, pointer, quotient
from .partials import NO_PEAK, clear_partial, finish
from .rows import Split, load_query
from .schedule import MAX_LENGTH, Request, find_share, read_request, tiles_of
from .shapes import ROWS
from .steps import accumulate, hide_unseen, scores_of, update_softmax
from .stretches import carry_over
from .tiles import load_tile, look_up, place_of

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attend_stretch(
    t: Tensors, s: Sizes, request: Request, split: Split, start: tl.tensor, stop: tl.tensor,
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
    seen = tl.where(s.causal != 0, request.length - tl.minimum(request.q_len - 1, MAX_LENGTH), MAX_LENGTH)

    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    mass = tl.zeros([ROWS, C.tokens], tl.float32)  # summed over tokens once, after the loop
    sums = ((tl.zeros([ROWS, C.group_width // C.decoder.planes], tl.float32),) * C.decoder.planes,) * C.groups
    # Ids, and the scales that a decoder takes, go a tile ahead: Triton would give up a stage for the ids, and
    # wait for the scales.
    factors: tl.tuple = 0, 0  # the decoder's, for the latent part and for the rotary one
    if C.format.scaled_operands:
        tops = C.format.load_scales(t, s, place_of(s, ids, start, stop, C), C)
        factors = [C.decoder.factors(scales) for scales in tops]

    for first in range(start, stop, C.tokens):
        place = place_of(s, ids, first, stop, C)
        ids = look_up(t, s, request, first + C.tokens, stop, C)
        if C.format.scaled_operands:
            ahead = C.format.load_scales(t, s, place_of(s, ids, first + C.tokens, stop, C), C)

        tile = load_tile(t, s, place, factors[0], C)
        scores, largest = scores_of(t, s, query, tile, place, factors[1], C)
        scores = hide_unseen(s, split, scores * gain[:, None], place, first, stop, seen, C)
        peak, mass, decay, weights = update_softmax(peak, mass, scores, largest, C)
        sums = accumulate(sums, decay, weights, tile, C)

        if C.format.scaled_operands:
            factors = [C.decoder.factors(scales) for scales in ahead]
            tops = tl.maximum(tops[0], ahead[0]), tl.maximum(tops[1], ahead[1])

    bad = request.bad
    if C.format.scaled_operands:
        bad |= tl.maximum(tl.max(tops[0]), tl.max(tops[1])) > C.format.largest_scale  # as a NaN's code is
    total = tl.where(bad, float("nan"), tl.sum(mass, 1))
    if resumes | pauses:
        sums, peak, total = carry_over(t, sums, peak, total, resumes, C)
    if not pauses:
        factor = tl.where(total == 0, 0.0, unit / C.headroom / total)
        finish(t, s, split, sums, factor, peak + tl.log2(total), C)


@triton.jit
def attend(t: Tensors, s: Sizes, softmax_scale: tl.float32, C: tl.constexpr) -> None:
    clear_partial(t, C)
    worker = quotient(tl.program_id(0), s.crew)
    own_row = (tl.program_id(0) - worker * s.crew.value) * ROWS
    share, at, number, end = find_share(t, s, worker, C)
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
            attend_stretch(t, s, request, split, start, stop, done > 0, pauses, softmax_scale, C)
        done = tl.where(pauses, done + s.stretch, 0)
        if not pauses:
            at += tl.where(rows > 0, 1 + tiles, 0)
            more = rows > s.crew.value * ROWS
            row, number = tl.where(more, row + s.crew.value * ROWS, 0), tl.where(more, number, number + 1)
