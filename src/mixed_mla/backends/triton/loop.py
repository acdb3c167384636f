"""The main loop: a running softmax over the tiles of a stretch."""

import triton
import triton.language as tl

from .arguments import Options, Sizes, Tensors, pointer
from .exponents import powers_of, settle, update_lifted_softmax
from .masks import hide_unseen, seen_by_all
from .partials import NO_PEAK
from .prefetch import prefetch_tile
from .rows import LOG2_E, Split, load_query
from .schedule import Request
from .sinks import add_sinks
from .steps import accumulate, no_sums, scores_of, update_softmax
from .tiles import factors_of, load_tile, look_up, place_of, trim_holes


@triton.jit
def unit_of(t: Tensors, C: tl.constexpr) -> tl.tensor:
    """A cached value over its operand."""
    unit = tl.full([], 1.0 if C.format.scaled_products else C.decoder.unit, tl.float32)  # or in the scales
    if C.format.one_scale:
        unit *= tl.load(pointer(t.scales, tl.float32))
    return unit


@triton.jit
def sum_stretch(
    t: Tensors, s: Sizes, o: Options, request: Request, split: Split, start: tl.tensor, stop: tl.tensor,
    softmax_scale: tl.tensor, unit: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`(sums, peak, total)` of the tokens from `start` up to `stop`, of which there is one at least."""
    if C.mode == "slots":
        stop = trim_holes(t, s, request, start, stop, C)
    ids = look_up(t, s, request, start, stop, C)
    q_unit = tl.load(pointer(t.q_scale, tl.float32), t.q_scale != 0, 1.0)
    query, gain = load_query(t, s, split, C)
    gain *= softmax_scale * LOG2_E * unit * q_unit
    seen = seen_by_all(s, request, C)

    peak = tl.full([C.rows], NO_PEAK, tl.float32)
    mass = tl.zeros([C.rows, C.tokens], tl.float32)  # summed over tokens once, after the loop
    sums = no_sums(C)
    # Ids, and scales of a byte, go a tile ahead: Triton would give up a stage for the ids, and wait for the
    # scales.
    factors: tl.tuple = 0, 0  # for the latent part and for the rotary one
    if C.format.scales_ahead:
        tops = C.format.load_scales(t, s, place_of(s, ids, start, stop, C), C)
        factors = factors_of(tops, C)

    # If the loop could be skipped, ptxas would wait for each wgmma. Their hoisted descriptors would spill.
    if C.warpgroups:
        tl.assume(start < stop)
    for first in tl.range(start, stop, C.tokens, disable_licm=C.warpgroups):
        place = place_of(s, ids, first, stop, C)
        ids = look_up(t, s, request, first + C.tokens, stop, C)
        if C.prefetches:
            prefetch_tile(t, s, place_of(s, ids, first + C.tokens, stop, C), C)
        if C.format.scales_ahead:
            ahead = C.format.load_scales(t, s, place_of(s, ids, first + C.tokens, stop, C), C)

        tile = load_tile(t, s, place, factors, C)
        scores, largest = scores_of(t, s, query, tile, place, factors, C)
        if C.format.has_exponents:
            exponents = C.format.load_exponents(t, s, place, C).T
            scores *= gain[:, None] * powers_of(exponents)
            scores = hide_unseen(o, s, split, scores, place, first, stop, seen, C)
            peak, mass, decay, weights = update_lifted_softmax(peak, mass, scores, exponents, C)
        else:
            scores = hide_unseen(o, s, split, scores * gain[:, None], place, first, stop, seen, C)
            peak, mass, decay, weights = update_softmax(peak, mass, scores, largest, C)
        sums = accumulate(sums, decay, weights, tile, C)

        if C.format.scales_ahead:
            factors = factors_of(ahead, C)
        if C.format.largest_scale is not None:
            tops = [tl.maximum(tops[part], ahead[part]) for part in C.part_numbers]

    total = tl.sum(mass, 1)
    if C.format.has_exponents:
        sums, peak, total = settle(sums, peak, total)
    if C.format.largest_scale is not None:
        top = tl.maximum(tl.max(tops[0]), tl.max(tops[1])) if C.rotary else tl.max(tops[0])
        total = tl.where(top > C.format.largest_scale, float("nan"), total)  # as a NaN's code is
    return sums, peak, total


@triton.jit
def normalise(
    o: Options, s: Sizes, split: Split, row: tl.tensor,
    peak: tl.tensor, total: tl.tensor, unit: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The factor that makes results of those rows' sums, and their base-2 LSE."""
    if C.sinks:
        peak, total, decay = add_sinks(o, s, split, row, peak, total)
    factor = tl.where(total == 0, 0.0, unit / C.headroom / total)
    if C.sinks:
        factor *= decay
    return factor, peak + tl.log2(total)
