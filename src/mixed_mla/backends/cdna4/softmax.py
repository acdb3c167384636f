"""A running softmax whose waves meet once a tile.

Each wave takes its tokens' weights against a peak of its own, and posts both in LDS. Peaks are whole
numbers, in base 2, so every wave brings all weights to the common peak by subtracting from their exponents.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.shapes import ROWS
from .hints import fence
from .operands import PLAIN, QUARTER, along, layout_of, left, quarters, relabel, right, sums_layout, whole
from .ring import read
from .shapes import LATENT, SPAN, WAVES

LOWEST = gl.constexpr(-3e38)  # a finite peak, so that a row which sees nothing subtracts no -inf from -inf


# `[ROWS, WAVES]`, all of a row in each lane.
ALL_PEAKS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2]], [[1, 0], [2, 0], [4, 0], [8, 0], [0, 0], [0, 0]], [[0, 0], [0, 0]], [], [16, 4]
    )
)


@gluon.constexpr_function
def weights_layout(tokens: int) -> gl.PaddedSharedLayout:
    """In LDS, with rows 16 bytes apart on the banks."""
    return gl.PaddedSharedLayout.with_identity_for([[tokens, 8]], [ROWS.value, tokens], [1, 0])


class Board(NamedTuple):
    weights: Any  # bf16 `[ROWS, tokens]`
    peaks: Any  # `[ROWS, WAVES]`


class Own(NamedTuple):
    """A wave's share of a tile."""

    peaks: Any  # `[ROWS, WAVES]`
    mass: Any  # `[ROWS, WAVES, 4]`: one value in each lane


class Running(NamedTuple):
    peak: Any  # `[ROWS]`
    mass: Any  # of the exact weights, for the LSE; as in `Own`
    total: Any  # `[ROWS, 4]`, all alike: that of the rounded weights, which divides out their rounding
    sums: Any


@gluon.jit
def _by_lane(x: gl.tensor) -> gl.tensor:
    return x.reshape(ROWS, WAVES, 4, 4)


@gluon.jit
def _one_in_each_lane(x: gl.tensor) -> gl.tensor:
    """Of a product with 16 equal columns."""
    return gl.split(gl.split(x.reshape(ROWS, 4, 2, 2))[0])[0]


@gluon.jit
def nothing_yet() -> Running:
    return Running(
        gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, sums_layout())),
        gl.sum(_by_lane(gl.zeros([ROWS, SPAN], gl.float32, PLAIN)), 3),
        _one_in_each_lane(gl.zeros([ROWS, 16], gl.float32, PLAIN)),
        gl.zeros([ROWS, LATENT], gl.float32, sums_layout()),
    )


@gluon.jit
def post_weights(scores: gl.tuple, board: Board) -> Own:
    top = scores[0]
    for i in gl.static_range(1, len(scores)):
        top = gl.maximum(top, scores[i])
    in_lane = gl.max(_by_lane(top), 3)
    peaks = gl.ceil(gl.maximum(gl.max(in_lane, 2), LOWEST))
    board.peaks.store(peaks)
    weights = [gl.exp2(_by_lane(x) - peaks[:, :, None][:, :, :, None]) for x in scores]
    rounded = [x.to(gl.bfloat16).reshape(ROWS, SPAN) for x in weights]
    if len(scores) == 1:
        board.weights.store(rounded[0])
        mass = weights[0]
    else:  # in one store, or the compiler would put a barrier between two
        board.weights.store(gl.join(*rounded).permute(0, 2, 1).reshape(ROWS, 2 * SPAN))
        mass = weights[0] + weights[1]
    return Own(peaks, gl.sum(mass, 3))


@gluon.jit
def common_peak(board: Board, old: gl.tensor) -> gl.tensor:
    return gl.maximum(old, relabel(gl.max(read(board.peaks, ALL_PEAKS), 1), layout_of(old)))


@gluon.jit
def read_weights(board: Board, SPAN_NUMBER: gl.constexpr, peak: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Brought from each wave's peak to the common one. A NaN may be lost here, and stays in the mass."""
    weights = read(board.weights.slice(SPAN_NUMBER * SPAN, SPAN, 1), layout_of(C.format.weights_like()))
    bits = weights.to(gl.uint16, bitcast=True).reshape(ROWS, WAVES, SPAN // WAVES)
    peaks = read(board.peaks, gl.SliceLayout(2, layout_of(bits)))
    drops = (gl.minimum(along(peak, peaks, 1) - peaks, 255.0).to(gl.int32) << 7).to(gl.uint16)[:, :, None]
    weights = (gl.maximum(bits, drops) - drops).to(gl.bfloat16, bitcast=True).reshape(ROWS, SPAN)
    return C.format.order_weights(weights)


@gluon.jit
def accumulate(
    old: Running,
    peak: gl.tensor,
    own: Own,
    weights: gl.tuple,
    values: gl.tuple,
    scales: gl.tuple,
    C: gl.constexpr,
) -> Running:
    """A tile's products start from 0 and are added in float32, so a matrix unit's rounding cannot pile up."""
    decay = gl.exp2(old.peak - peak)
    mass = own.mass * gl.exp2(own.peaks - along(peak, own.peaks, 1))[:, :, None]
    mass = gl.fma(old.mass, along(decay, own.peaks, 1)[:, :, None], mass)
    total = gl.zeros([ROWS, 16], gl.float32, PLAIN)
    for i in gl.static_range(len(weights)):
        ones = gl.full([SPAN, 16], 1, gl.bfloat16, right(PLAIN, C.format.depth))
        total = gl.amd.cdna4.mfma(relabel(weights[i], left(PLAIN, C.format.depth)), ones, total)
    total = gl.fma(old.total, along(decay, old.total, 1), _one_in_each_lane(total))

    earlier, values = quarters(old.sums), [quarters(x) for x in values]
    sums: gl.tuple = ()
    for j in gl.static_range(4):
        added = gl.zeros([ROWS, LATENT // 4], gl.float32, QUARTER)
        for i in gl.static_range(len(weights)):
            operand = C.format.widen(values[i][j], scales[i], j)
            added = gl.amd.cdna4.mfma(relabel(weights[i], left(QUARTER, C.format.depth)), operand, added)
        sums += (gl.fma(relabel(earlier[j], QUARTER), along(decay, added, 1), added),)
        if C.format.has_scales:
            fence()
    return Running(peak, mass, total, relabel(whole(sums), sums_layout()))


@gluon.jit
def normalised(running: Running, unit: gl.tensor, bad: gl.tensor) -> gl.tuple:
    """The result, and its LSE in base 2. `unit` is a cached value over its operand."""
    mass = relabel(gl.sum(gl.sum(running.mass, 2), 1), layout_of(running.peak))
    mass = gl.where(bad, float("nan"), mass)
    factor = gl.where(mass == mass, unit / relabel(gl.max(running.total, 1), layout_of(mass)), float("nan"))
    return running.sums * gl.where(mass == 0, 0.0, factor)[:, None], running.peak + gl.log2(mass)
