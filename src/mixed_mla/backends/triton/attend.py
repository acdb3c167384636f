"""A program's splits, each a running softmax over tiles. Query rows are the M of both products."""

import triton
import triton.language as tl

from .arguments import Sizes, Tensors, pointer, quotient
from .elements import exponent_of
from .partials import NO_PEAK, clear_partial, finish
from .planes import fp4_factors
from .rows import Split, load_query
from .schedule import MAX_LENGTH, Request, find_share, read_request, tiles_of
from .shapes import LARGEST_SCALE, LATENT, ROTARY, ROWS
from .stretches import carry_over
from .tiles import (
    load_block_scales,
    load_group_scales,
    load_planes,
    load_words,
    look_up,
    place_of,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def add_scores(scores: tl.tensor, query: tl.tuple, keys: tl.tuple) -> tl.tensor:
    for j in tl.static_range(len(query)):
        scores = tl.dot(query[j], keys[j % len(keys)].T, scores)
    return scores


@triton.jit
def accumulate(sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for j in tl.static_range(len(values)):
        updated += (tl.dot(weights.to(values[j].dtype), values[j], sums[j] * decay),)
    return updated


@triton.jit
def attend_stretch(
    t: Tensors, s: Sizes, request: Request, split: Split, start: tl.tensor, stop: tl.tensor,
    resumes: tl.tensor, pauses: tl.tensor, softmax_scale: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """From token `start` up to `stop`. The split has more before if it resumes, and after if it pauses."""
    TILE: tl.constexpr = C.tokens
    COLUMNS: tl.constexpr = LATENT // C.groups
    HEADROOM: tl.constexpr = 2.0**14 if C.operand == tl.float16 else 1.0  # keeps faint weights in its range
    ids = look_up(t, s, request, start, stop, C)
    unit = 1.0 if C.format == "fp8_block" else C.unit  # fp8_block's is part of its scales
    if C.format == "fp8" or C.format == "fp8_fnuz":
        unit *= tl.load(pointer(t.scales, tl.float32))
    q_unit = tl.load(pointer(t.q_scale, tl.float32), t.q_scale != 0, 1.0)
    q_latent, q_rotary, gain = load_query(t, s, split, C)
    gain *= softmax_scale * LOG2_E * unit * q_unit
    # The request's first query sees this many tokens, and each later one sees one more.
    seen = tl.where(s.causal != 0, request.length - tl.minimum(request.q_len - 1, MAX_LENGTH), MAX_LENGTH)

    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    mass = tl.zeros([ROWS, TILE], tl.float32)  # summed over tokens once, after the loop
    sums = ((tl.zeros([ROWS, COLUMNS // C.planes], tl.float32),) * C.planes,) * C.groups
    # Ids and E8M0 scales go a tile ahead: Triton would give up a stage for the ids, and wait for the scales.
    factors: tl.tuple = 0, 0
    if C.format == "mxfp4":
        tops = load_block_scales(t, s, place_of(s, ids, start, stop, C), C)
        factors = [fp4_factors(scales, C) for scales in tops]
    for first in range(start, stop, TILE):
        place = place_of(s, ids, first, stop, C)
        ids = look_up(t, s, request, first + TILE, stop, C)
        if C.format == "mxfp4":
            ahead = load_block_scales(t, s, place_of(s, ids, first + TILE, stop, C), C)
        latent = [
            load_planes(t.data + g * COLUMNS, s.data, place, factors[0], COLUMNS, C) for g in C.group_numbers
        ]

        scores = tl.zeros_like(mass)
        if C.format == "fp8_block":
            scales = load_group_scales(t, s, place, C)
            scores = add_scores(
                scores, q_rotary, (load_words(t.rope, s.rope, place, ROTARY, tl.bfloat16, C),)
            )
            largest = tl.full([1, TILE], 2.0**-63, tl.float32)
            for g in tl.static_range(4):
                scores += add_scores(tl.zeros_like(mass), q_latent[g], latent[g]) * scales[g]
                largest = tl.maximum(largest, tl.abs(scales[g]))
        else:
            scores = add_scores(scores, q_latent[0], latent[0])
            scores = add_scores(scores, q_rotary, load_planes(t.rope, s.rope, place, factors[1], ROTARY, C))
        scores *= gain[:, None]

        if not C.runs:
            scores += tl.where(place.bad, float("nan"), tl.where(place.real, 0.0, float("-inf")))[None, :]
        # The branch also hides the chain of products from AMD's layout pass, which would have every warp
        # compute all the scores.
        if (tl.minimum(seen, stop) - first < TILE) | (place.bad if C.runs else False):
            later = quotient(split.first_row + tl.arange(0, ROWS), s.heads)
            ends = tl.minimum(seen + tl.minimum(later, MAX_LENGTH - 1), stop) - first
            scores = tl.where(tl.arange(0, TILE)[None, :] < ends[:, None], scores, float("-inf"))
            scores = tl.where(place.bad if C.runs else place.bad[None, :], float("nan"), scores)

        # Under fp8_block, a weight times its token's scales must fit fp16.
        lifted = scores + exponent_of(largest).to(tl.float32) if C.format == "fp8_block" else scores
        new_peak = tl.maximum(peak, tl.max(lifted, 1))
        decay, weights = tl.exp2(peak - new_peak)[:, None], tl.exp2(scores - new_peak[:, None])
        peak, mass = new_peak, mass * decay + weights
        weights *= HEADROOM
        if C.format == "fp8_block":
            sums = [accumulate(sums[g], decay, weights * scales[g], latent[g]) for g in C.group_numbers]
        else:
            sums = (accumulate(sums[0], decay, weights, latent[0]),)
        if C.format == "mxfp4":
            factors = [fp4_factors(scales, C) for scales in ahead]
            tops = tl.maximum(tops[0], ahead[0]), tl.maximum(tops[1], ahead[1])

    bad = request.bad
    if C.format == "mxfp4":
        bad |= tl.maximum(tl.max(tops[0]), tl.max(tops[1])) > LARGEST_SCALE  # as is the byte for NaN
    total = tl.where(bad, float("nan"), tl.sum(mass, 1))
    if resumes | pauses:
        sums, peak, total = carry_over(t, sums, peak, total, resumes, C)
    if not pauses:
        factor = tl.where(total == 0, 0.0, unit / HEADROOM / total)
        finish(t, s, split, sums, factor, peak + tl.log2(total), C)


@triton.jit
def attend(t: Tensors, s: Sizes, softmax_scale: tl.float32, C: tl.constexpr) -> None:
    clear_partial(t)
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
                last - first + 1, worker - first, request.entry, request.first_query,
                row + own_row, tl.minimum(rows - own_row, ROWS),
            )  # fmt: skip
            attend_stretch(t, s, request, split, start, stop, done > 0, pauses, softmax_scale, C)
        done = tl.where(pauses, done + s.stretch, 0)
        if not pauses:
            at += tl.where(rows > 0, 1 + tiles, 0)
            more = rows > s.crew.value * ROWS
            row, number = tl.where(more, row + s.crew.value * ROWS, 0), tl.where(more, number, number + 1)
