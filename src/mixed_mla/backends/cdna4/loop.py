"""One split: a running softmax over the tiles of a ring, with two barriers to a tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import Sizes, Tensors, pointer, quotient
from ..triton.rows import LOG2_E, Split, row_offset
from ..triton.schedule import MAX_LENGTH, Request
from ..triton.shapes import ROWS
from .hints import fence
from .operands import PLAIN, along, column_numbers, relabel, row_numbers, sums_layout
from .places import Tokens, find_page, has_bad_page, inside
from .ring import WIDEST, Parts, as_written, await_tile, drain, fetch_tile, slot_of
from .shapes import LATENT, ROTARY, SLOTS, SPAN, WAVES
from .softmax import (
    Board,
    Running,
    accumulate,
    common_peak,
    normalised,
    nothing_yet,
    post_weights,
    read_weights,
    weights_layout,
)


class Fixed(NamedTuple):
    """What all steps of a split have in common."""

    query: Any
    gain: Any  # from a product to a score in base 2
    ends: Any  # each row sees the tokens before its own
    rings: Any  # for each span of a tile
    board: Any


class Ahead(NamedTuple):
    """For each span. Loads return in order, so what a step needs is asked for before the next tile is."""

    scales: Any  # of the step's own tile
    pages: Any  # of the next tile
    far_pages: Any  # of the one after it, which the step fetches; not yet awaited


@gluon.jit
def find_pages(s: Sizes, own: Tokens, first: gl.tensor, C: gl.constexpr) -> gl.tuple:
    return [find_page(s, own, first + i * SPAN, C) for i in C.spans]


@gluon.jit
def look_ahead(
    t: Tensors, s: Sizes, own: Tokens, first: gl.tensor, pages: gl.tuple, next_pages: gl.tuple,
    WHOLE: gl.constexpr, C: gl.constexpr,
) -> Ahead:  # fmt: skip
    """For the step at token `first`."""
    scales = pages  # which a format with no scales ignores
    if C.format.has_scales:
        scales = [C.format.load_scales(t, s, own, first + i * SPAN, pages[i], WHOLE, C) for i in C.spans]
    return Ahead(scales, next_pages, find_pages(s, own, first + SLOTS * C.tokens, C))


@gluon.jit
def hide_from(scores: gl.tensor, ends: gl.tensor) -> gl.tensor:
    return gl.where(column_numbers(SPAN, PLAIN)[None, :] < along(ends, scores, 1), scores, float("-inf"))


@gluon.jit
def take_tile(
    t: Tensors, s: Sizes, own: Tokens, f: Fixed, first: gl.tensor, slot: gl.tensor,
    ahead: Ahead, running: Running, WHOLE: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """WHOLE if every row sees all of the tile, and no tile that it fetches passes the end."""
    tile = await_tile(f.rings, slot, C)
    scores = [relabel(C.format.scores(f.query, tile[i], ahead.scales[i]), PLAIN) * f.gain for i in C.spans]
    if not WHOLE:
        scores = [hide_from(scores[i], f.ends - (first + i * SPAN)) for i in C.spans]
    values = [C.format.read_values(span) for span in tile]
    posted = post_weights(scores, f.board)
    far_pages = [inside(s, x, C) for x in ahead.far_pages]
    further = look_ahead(t, s, own, first + C.tokens, ahead.pages, far_pages, WHOLE, C)

    # The compiler puts the second barrier here. All weights are then posted, and the tile's slot is free.
    peak = common_peak(f.board, running.peak)
    weights = [read_weights(f.board, i, peak, C) for i in C.spans]
    fetch_tile(t, s, own, first + SLOTS * C.tokens, far_pages, f.rings, slot, WHOLE, C)
    fence()
    return further, accumulate(running, peak, posted, weights, values, ahead.scales, C)


@gluon.jit
def take_tiles(
    t: Tensors, s: Sizes, own: Tokens, f: Fixed, seen: gl.tensor, ahead: Ahead, C: gl.constexpr
) -> Running:
    """Every row sees the request's first `seen` tokens. The main loop, and then the last few tiles."""
    ROUND: gl.constexpr = (SLOTS if C.unrolled else 1) * C.tokens
    plain = gl.maximum(gl.minimum(seen, own.stop - SLOTS * C.tokens) - own.start, 0)
    edge, running = own.start + (plain & (MAX_LENGTH - ROUND)), nothing_yet()
    for first in range(own.start, edge, ROUND):
        for i in gl.static_range(ROUND // C.tokens):
            slot = i if C.unrolled else slot_of(own, first, C)
            ahead, running = take_tile(t, s, own, f, first + i * C.tokens, slot, ahead, running, True, C)
    for first in range(edge, own.stop, C.tokens):
        ahead, running = take_tile(t, s, own, f, first, slot_of(own, first, C), ahead, running, False, C)
    return running


@gluon.jit
def attend_split(
    t: Tensors, s: Sizes, request: Request, split: Split, own: Tokens, scale: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """The result over these tokens, and its LSE in base 2."""
    LONG: gl.constexpr = LATENT * C.format.bits // 8
    SHORT: gl.constexpr = ROTARY * C.format.bits // 8
    rings = [  # one for each span, or the compiler would put a barrier between their copies
        Parts(
            gl.allocate_shared_memory(gl.uint8, [SLOTS, SPAN, LONG], as_written(LONG, C.format.padding)),
            gl.allocate_shared_memory(gl.uint8, [SLOTS, SPAN, SHORT], as_written(SHORT, WIDEST)),
        )
        for _ in C.spans
    ]
    board = Board(
        gl.allocate_shared_memory(gl.bfloat16, [ROWS, C.tokens], weights_layout(C.tokens)),
        gl.allocate_shared_memory(gl.float32, [ROWS, WAVES], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )

    # The query is asked for ahead of the first tiles, and prepared while they are on their way.
    pages = find_pages(s, own, own.start, C), find_pages(s, own, own.start + C.tokens, C)
    row = gl.minimum(row_numbers(ROWS, sums_layout()), split.rows - 1)
    latent, rotary = t.q + row_offset(s, s.q, split, row), t.q_rope + row_offset(s, s.q_rope, split, row)
    query = C.format.load_query(latent, rotary)
    unit = gl.load(pointer(t.scales, gl.float32)) if C.format.one_scale else 1.0
    pages = [inside(s, x, C) for x in pages[0]], [inside(s, x, C) for x in pages[1]]
    ahead = look_ahead(t, s, own, own.start, pages[0], pages[1], False, C)
    fence()
    for slot in gl.static_range(SLOTS):
        fetch_tile(t, s, own, own.start + slot * C.tokens, pages[slot], rings, slot, False, C)
    query = C.format.prepare_query(query)

    seen = gl.where(s.causal != 0, request.length - gl.minimum(request.q_len - 1, MAX_LENGTH), MAX_LENGTH)
    ends = gl.minimum(seen + gl.minimum(quotient(split.first_row + row, s.heads), MAX_LENGTH - 1), own.stop)
    running = take_tiles(t, s, own, Fixed(query, scale * LOG2_E * unit, ends, rings, board), seen, ahead, C)
    drain(rings)
    return normalised(running, unit, has_bad_page(s, own) if C.mode == "pages" else False)
