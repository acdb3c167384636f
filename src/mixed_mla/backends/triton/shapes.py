"""What a decode kernel is compiled for, and its tile on each architecture."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

LATENT, ROTARY = tl.constexpr(512), tl.constexpr(64)
ROWS = tl.constexpr(16)  # query rows to a program: the M of the smallest matrix instruction


class Tile(NamedTuple):
    tokens: int
    stages: int
    programs_per_sm: int  # as many as registers and shared memory keep resident


# By architecture, then by the bits of a value. Only sm_90 was timed; the rest were chosen from their assembly.
TILES = {
    "sm_80": {16: Tile(32, 3, 1), 8: Tile(32, 3, 2), 4: Tile(32, 3, 2)},
    "sm_90": {16: Tile(32, 3, 2), 8: Tile(64, 3, 2), 4: Tile(64, 3, 2)},
    "gfx942": {16: Tile(64, 1, 1), 8: Tile(64, 2, 1), 4: Tile(64, 2, 1)},
    "gfx950": {16: Tile(64, 2, 1), 8: Tile(64, 2, 1), 4: Tile(64, 2, 1)},
}
BITS = {"bf16": 16, "fp16": 16, "fp8": 8, "fp8_fnuz": 8, "fp8_block": 8, "mxfp4": 4}
NATIVE = {"gfx942": ("fp8_fnuz",), "gfx950": ("fp8", "fp8_block", "mxfp4")}  # what AMD's hardware converts


@dataclass(frozen=True)
class Shape:
    """Neither the batch size nor a length is among it."""

    arch: str  # such as "sm_90" or "gfx950"
    format: str
    query: str = "bf16"  # q's type, by the name of the format that has it
    mode: str = "contiguous"  # how tokens are found; or "pages", or "slots"
    runs: bool = True  # whether a tile's tokens lie at even steps in memory
    wide: bool = False  # whether the pages or slots are int64
    aligned: bool = True  # whether the rows of q and out start on multiples of 16 bytes

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can be launched while the one before it drains."""
        return not self.amd and int(self.arch[3:]) >= 90

    @property
    def tile(self) -> Tile:
        """Other cards take the tiles of the one with least shared memory. Data-centre Blackwell has sm_90's."""
        other = "gfx942" if self.amd else "sm_90" if self.arch.startswith("sm_10") else "sm_80"
        return TILES.get(self.arch, TILES[other])[self.bits]

    @property
    def tokens(self) -> int:
        return self.tile.tokens

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def decoder(self) -> str:
        """See planes.py."""
        if self.bits == 16 or self.format in NATIVE.get(self.arch, ()):
            return "native"
        if self.amd or self.format == "fp8_fnuz":
            return "portable"
        return "cvt" if self.bits == 8 and int(self.arch[3:]) >= 89 else "ptx"

    @property
    def planes(self) -> int:
        return 1 if self.decoder == "native" else 16 // self.bits

    @property
    def groups(self) -> int:
        """Runs of latent columns that have a scale of their own, outside the products."""
        return 4 if self.format == "fp8_block" else 1

    @property
    def group_numbers(self) -> tuple[int, ...]:
        """For comprehensions, which Triton runs over tuples alone."""
        return tuple(range(self.groups))

    @property
    def unit(self) -> float:
        """A cached value over its decoded one, but for scales."""
        by_bits = self.bits == 8 and self.decoder in ("ptx", "portable")
        return 1.0 if not by_bits else 128.0 if self.format == "fp8_fnuz" else 256.0

    @property
    def operand(self) -> Any:
        return tl.bfloat16 if self.format in ("bf16", "mxfp4") else tl.float16

    @property
    def result(self) -> Any:
        return tl.float16 if "fp16" in (self.query, self.format) else tl.bfloat16
