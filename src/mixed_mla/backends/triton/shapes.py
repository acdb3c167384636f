"""What a decode kernel is compiled for, and its tile on each architecture."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton.language as tl

from .elements import Element
from .scratch import Room
from .traits import Decoder, Traits, is_amd, sm_of

ROWS = tl.constexpr(16)  # the fewest query rows to a program: the M of the smallest matrix instruction
LEAST_DEPTH = 16  # columns: its K


class Tiling(NamedTuple):
    tokens: int
    stages: int
    programs_per_sm: int  # as many as registers and shared memory keep resident
    warps: int = 4


# By latent width: for 16-bit values, and for packed ones. Only sm_90's at 512 were timed; the others were
# chosen from their assembly. Narrow tokens keep as many bytes in flight by more programs, or by longer tiles,
# but none is longer than the usual page of 64, so that it stays a run.
TILINGS = {
    "sm_80": {
        512: (Tiling(32, 3, 1), Tiling(32, 3, 2)),
        256: (Tiling(32, 3, 2), Tiling(64, 3, 2)),
        128: (Tiling(64, 3, 2), Tiling(64, 3, 3)),
    },
    "sm_90": {
        512: (Tiling(32, 3, 2), Tiling(32, 3, 2)),
        256: (Tiling(32, 4, 2), Tiling(64, 3, 2)),
        128: (Tiling(64, 3, 3), Tiling(64, 3, 3)),
    },
    "gfx942": {
        512: (Tiling(64, 1, 1), Tiling(64, 2, 1)),
        256: (Tiling(64, 1, 2), Tiling(64, 2, 2)),
        128: (Tiling(64, 2, 2), Tiling(64, 2, 2)),
    },
    "gfx950": {
        512: (Tiling(64, 2, 1), Tiling(64, 2, 1)),
        256: (Tiling(64, 2, 2), Tiling(64, 2, 2)),
        128: (Tiling(64, 2, 3), Tiling(64, 2, 3)),
    },
}

# For programs of more rows, at a latent width of 512: by a value's bits and the values that share a scale,
# and then by rows. NVIDIA's were timed on an H100, each with its own card's matrix instruction. AMD's were
# chosen from their assembly. With 64 rows, sm_100 would keep its sums in tensor memory, which was never run.
TALL_TILINGS = {
    "sm_80": {
        (16, 0): {64: Tiling(32, 3, 1, 8)},
        (8, 0): {32: Tiling(64, 3, 1, 8)},
        (4, 32): {32: Tiling(64, 3, 1, 8)},
    },
    "sm_90": {
        (16, 0): {32: Tiling(32, 3, 2), 64: Tiling(64, 2, 1, 8)},
        (8, 0): {32: Tiling(64, 3, 1, 8), 64: Tiling(64, 3, 1, 8)},
        (8, 128): {64: Tiling(64, 2, 1, 8)},
        (6, 64): {64: Tiling(64, 3, 1, 8)},
        (4, 32): {64: Tiling(64, 3, 1, 8)},
        (4, 16): {64: Tiling(64, 3, 1, 8)},
    },
    "sm_100": {
        (16, 0): {32: Tiling(64, 3, 1, 8)},
        (8, 0): {32: Tiling(64, 3, 1, 8)},
        (8, 128): {32: Tiling(64, 3, 1, 8)},
        (4, 32): {32: Tiling(64, 3, 1, 8)},
    },
    "gfx942": {
        (16, 0): {32: Tiling(64, 1, 1)},
        (8, 0): {32: Tiling(64, 2, 1)},
        (4, 32): {32: Tiling(64, 2, 1)},
    },
    "gfx950": {
        (16, 0): {64: Tiling(32, 2, 1, 8)},
        (8, 0): {32: Tiling(64, 2, 1)},
        (4, 32): {32: Tiling(64, 2, 1)},
    },
}


@dataclass(frozen=True)
class Shape:
    """Neither the batch size nor a length is among it."""

    arch: str  # such as "sm_90" or "gfx950"
    format: Traits
    latent: int  # with the next, a token's values
    rotary: int
    query: Element
    result: Element
    mode: str = "contiguous"  # how tokens are found; or "pages", or "slots"
    runs: bool = True  # whether a tile's tokens lie at even steps in memory
    wide: bool = False  # whether the pages or slots are int64
    aligned: bool = True  # whether the rows of q and out start on multiples of 16 bytes
    sinks: bool = False
    masked: bool = False  # whether a mask stands in for the causal triangle
    invariant: bool = False  # whether a request's bits must not depend on the batch
    uneven: bool = False  # whether q is packed, and its requests may have fewer rows than the average
    rows: int = ROWS.value  # of the query, to a program: one of `heights`

    fills_empty = True  # empty requests take no steps: see empties.py

    @property
    def amd(self) -> bool:
        return is_amd(self.arch)

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can be launched while the one before it drains."""
        return sm_of(self.arch) >= 90

    @cached_property
    def _tilings(self) -> dict[int, Tiling]:
        """By rows. B200 and B300 have sm_90's shared memory. Other cards take the tiles that need least."""
        arch = "sm_100" if self.arch.startswith("sm_10") else self.arch
        other = "gfx942" if self.amd else "sm_90" if arch == "sm_100" else "sm_80"
        bits = self.format.element.bits
        tilings = {ROWS.value: TILINGS.get(arch, TILINGS[other])[self.latent][bits < 16]}
        operands = self.format.operand, self.format.rotary or self.format.operand
        whole = all(
            self.query.mantissa_bits <= x.mantissa_bits for x in operands
        )  # or it takes twice the room
        if self.latent == 512 and whole:
            tilings |= TALL_TILINGS.get(arch, {}).get((bits, self.format.block), {})
        return tilings

    @property
    def heights(self) -> tuple[int, ...]:
        """The rows that a program can take, fewest first."""
        return tuple(self._tilings)

    @property
    def tiling(self) -> Tiling:
        return self._tilings[self.rows]

    @property
    def tall(self) -> bool:
        return self.rows > ROWS.value

    @property
    def warpgroups(self) -> bool:
        """Whether the products are wgmma's, which reads its operands from shared memory."""
        return self.rows == 64 and self.arch == "sm_90"

    @property
    def prefetches(self) -> bool:
        """Whether the next tile is called to L2: its copy into shared memory starts too late."""
        return self.warpgroups and self.runs and self.format.element.bits == 16

    @property
    def query_as_stored(self) -> bool:
        """Whether the query's rows are its operands."""
        return self.query is self.format.element is self.format.operand

    @cached_property
    def room(self) -> Room:
        query_width = self.latent + self.rotary if self.warpgroups and not self.query_as_stored else 0
        return Room(self.rows, self.latent, query_width, self.invariant)

    @property
    def lone_step(self) -> float:
        """The time of a tile that a program reads alone, over that of one which its crew shares."""
        return 1.5 if self.format.element.bits == 16 and self.rows == ROWS.value else 1.0

    @property
    def tokens(self) -> int:
        return self.tiling.tokens

    @property
    def decoder(self) -> Decoder:
        return self.format.decoder_on(self.arch)

    @property
    def group_width(self) -> int:
        """Latent columns that have products of their own."""
        return self.format.block if self.format.scaled_products else self.latent

    @property
    def groups(self) -> int:
        return (self.latent - self.format.tail) // self.group_width

    @property
    def group_numbers(self) -> tuple[int, ...]:
        """For comprehensions, which Triton runs over tuples alone."""
        return tuple(range(self.groups))

    @property
    def part_numbers(self) -> tuple[int, ...]:
        """Likewise, of the latent part and any rotary one."""
        return (0, 1) if self.rotary else (0,)

    @property
    def rotary_planes(self) -> int:
        """Of coded rotary values. Planes that are too narrow for a product are joined."""
        return self.decoder.planes if self.rotary >= LEAST_DEPTH * self.decoder.planes else 1

    @property
    def headroom(self) -> float:
        """A factor that keeps faint weights in the operands' range."""
        return 1.0 if self.format.operand.full_range else 2.0**14

    @property
    def skips_decay(self) -> bool:
        """Whether a tile that raises no row's peak branches round the sums' decay, which is then 1.

        On Hopper that gains 3% where decoding fills the issue slots, and loses 1 to 5% elsewhere.
        """
        return self.format.element.bits < 8 and not self.amd and not self.warpgroups
