"""What the kernel is compiled for, and what it asks of a format."""

from dataclasses import dataclass
from typing import Any

from triton.experimental.gluon import language as gl

from ..triton.shapes import ROWS

LATENT, ROTARY = gl.constexpr(512), gl.constexpr(64)
WAVES = gl.constexpr(
    4
)  # to a program. Each scores a quarter of the tokens, and sums a quarter of the columns
THREADS = gl.constexpr(64 * WAVES)
SPAN = gl.constexpr(64)  # tokens that are copied from one address: the usual page. A tile has one or two
SLOTS = gl.constexpr(2)  # tiles in the ring


@dataclass(frozen=True, eq=False)
class Reader:
    """How a span of a format's bytes becomes operands. Each file in formats/ has one."""

    name: str
    bits: int  # of a value
    cell: gl.dtype  # what LDS is read as
    padding: int  # bytes after each chunk in LDS: as many of a token as 16 lanes read for the values
    depth: int  # neighbouring tokens that a lane holds in the operands of the sums
    spans: int  # in a tile
    programs_per_cu: int  # whose rings fit its 160 KB of LDS
    # These are jit functions.
    load_query: Any  # (addresses of the latent rows, those of the rotary ones) to a tuple
    prepare_query: Any  # that to what `scores` takes
    scores: Any  # (query, span, scales) to float32 `[ROWS, SPAN]`
    read_values: Any  # (span) to registers, after which its place in the ring is free
    weights_like: Any  # () to a `[ROWS, SPAN]` in the layout in which the weights are read
    order_weights: Any  # (those) to the order of tokens that `widen` gives
    widen: Any  # (a quarter of the values, scales, its number) to the bf16 operand of that quarter's sums
    load_scales: Any = None  # (t, s, own, span, page, WHOLE, C) to what the others take as scales
    unrolled: bool = False  # whether the main loop takes the whole ring: fewer instructions, more registers
    one_scale: bool = False  # whether one float32 multiplies every token

    @property
    def has_scales(self) -> bool:
        return self.load_scales is not None


@dataclass(frozen=True)
class Variant:
    format: Reader
    mode: str = "contiguous"  # or "pages"
    runs: bool = True  # whether a span's tokens lie at even steps. If not, each token is looked up

    amd = True
    rows = ROWS.value
    fills_empty = False  # an empty request takes steps, as any other

    @property
    def tokens(self) -> int:
        """In a tile."""
        return self.format.spans * SPAN.value

    @property
    def unrolled(self) -> bool:
        return self.format.unrolled and self.runs

    @property
    def spans(self) -> tuple[int, ...]:
        """Their numbers, for comprehensions, which Triton runs over tuples alone."""
        return tuple(range(self.format.spans))
