"""What the main loop does with a tile. Query rows are the M of both products."""

import triton
import triton.language as tl

from .arguments import Sizes, Tensors
from .elements import exponent_of
from .rows import Query
from .tiles import Tile, load_rotary
from .words import Place

LEAST_SCALE = tl.constexpr(2.0**-63)  # for a token whose scales are all smaller, or which is not there


@triton.jit
def apart(s: Sizes, product: tl.tensor) -> tl.tensor:
    """The same, through a branch that is never taken, and past which Triton sees no other product."""
    if s.requests < 0:
        product = -product
    return product


@triton.jit
def add_scores(s: Sizes, scores: tl.tensor, query: tl.tuple, keys: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Of products that feed one another, Triton gives warps whole rows. In a tall tile, half would repeat."""
    for j in tl.static_range(len(query)):
        if C.warpgroups:
            scores = tl.fma(tl.dot(query[j], keys[j % len(keys)].T), 1.0, scores)
        elif C.tall and not C.amd:
            scores += apart(s, tl.dot(query[j], keys[j % len(keys)].T))
        else:
            scores = tl.dot(query[j], keys[j % len(keys)].T, scores)
    return scores


@triton.jit
def scores_of(
    t: Tensors, s: Sizes, query: Query, tile: Tile, place: Place, factors: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The scores, `[rows, tokens]`, and under `scaled_products` each token's largest scale.

    The rotary part is loaded where it is used: any sooner, it takes more registers.
    """
    zeros, largest = tl.zeros([C.rows, C.tokens], tl.float32), tl.full([1, C.tokens], LEAST_SCALE, tl.float32)
    if C.format.scaled_products:
        scores = zeros
        if C.format.tail:
            scores = add_scores(s, scores, query.rotary, tile.tail, C)
        elif C.rotary:
            scores = add_scores(s, scores, query.rotary, load_rotary(t, s, place, factors, C), C)
        for g in tl.static_range(C.groups):
            scores += add_scores(s, zeros, query.latent[g], tile.latent[g], C) * tile.scales[g]
            largest = tl.maximum(largest, tl.abs(tile.scales[g]))
    else:
        scores = add_scores(s, zeros, query.latent[0], tile.latent[0], C)
        if C.rotary:
            scores = add_scores(s, scores, query.rotary, load_rotary(t, s, place, factors, C), C)
    return scores, largest


@triton.jit
def update_softmax(
    peak: tl.tensor, mass: tl.tensor, scores: tl.tensor, largest: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The new peak and mass, the decay of the earlier sums, and the tile's weights."""
    # A weight times its token's scales must fit an operand.
    lifted = scores + exponent_of(largest).to(tl.float32) if C.format.scaled_products else scores
    new_peak = tl.maximum(peak, tl.max(lifted, 1))
    decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    return new_peak, mass * decay[:, None] + weights, decay, weights * C.headroom


@triton.jit
def no_sums(C: tl.constexpr) -> tl.tuple:
    """The planes of each group of columns, and then of the tail."""
    sums = (
        (tl.zeros([C.rows, C.group_width // C.decoder.planes], tl.float32),) * C.decoder.planes,
    ) * C.groups
    if C.format.tail:
        sums += ((tl.zeros([C.rows, C.format.tail], tl.float32),),)
    return sums


@triton.jit
def decayed(planes: tl.tuple, decay: tl.tensor) -> tl.tuple:
    return [plane * decay[:, None] for plane in planes]


@triton.jit
def add_values(
    sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    if C.skips_decay and tl.min(decay) < 1:
        sums = decayed(sums, decay)
    updated: tl.tuple = ()
    for j in tl.static_range(len(values)):
        operand = weights.to(values[j].dtype)
        updated += (tl.dot(operand, values[j], sums[j] if C.skips_decay else sums[j] * decay[:, None]),)
    return updated


@triton.jit
def accumulate(sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, tile: Tile, C: tl.constexpr) -> tl.tuple:
    if C.format.scaled_products:
        updated: tl.tuple = ()
        for g in tl.static_range(C.groups):
            updated += (add_values(sums[g], decay, weights * tile.scales[g], tile.latent[g], C),)
    else:
        updated = (add_values(sums[0], decay, weights, tile.latent[0], C),)
    if C.format.tail:
        updated += (add_values(sums[C.groups], decay, weights, tile.tail, C),)
    return updated
