"""Scratch memory, in which each program has a room of the same layout."""

from dataclasses import dataclass

import triton
import triton.language as tl

from .arguments import Tensors

RECORD_BYTES = 128  # a cache line
PIECES_PER_ROOM = tl.constexpr(3)  # so that the rooms of 22 workers hold the 64 pieces of a long request


@dataclass(frozen=True)
class Room:
    """In bytes: a record for the second launch, a carry, the query, and then two partials or some pieces."""

    rows: int
    latent: int
    query_width: int  # 16-bit operands in a row, or 0 if they do not pass through memory
    invariant: bool

    @property
    def carry_at(self) -> int:
        return RECORD_BYTES

    @property
    def carry_bytes(self) -> int:
        """Float32 sums, then each row's peak and total. A piece is kept as a carry."""
        return 4 * self.rows * (self.latent + 2)

    @property
    def query_at(self) -> int:
        return self.carry_at + self.carry_bytes

    @property
    def parts_at(self) -> int:
        return self.query_at + 2 * self.rows * self.query_width

    @property
    def lses_at(self) -> int:
        """In a partial, after its values in the result's 16 bits: each row's base-2 LSE."""
        return 2 * self.rows * self.latent

    @property
    def units_at(self) -> int:
        """Then each row's unit, if the result's range is short."""
        return self.lses_at + 4 * self.rows

    @property
    def partial_bytes(self) -> int:
        return self.units_at + 4 * self.rows

    @property
    def size(self) -> int:
        parts = PIECES_PER_ROOM.value * self.carry_bytes if self.invariant else 2 * self.partial_bytes
        return self.parts_at + parts


@triton.jit
def room_of(t: Tensors, program: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return t.scratch + program * C.room.size
