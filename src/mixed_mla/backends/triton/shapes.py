"""What a decode kernel is compiled for, and its tile on each architecture."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

LATENT, ROTARY = tl.constexpr(512), tl.constexpr(64)
ROWS = tl.constexpr(16)  # query rows to a program: the M of the smallest matrix instruction
# An E8M0 byte, 2^49. One bf16 factor cannot span all scales and make up for the "ptx" decoder's 2^-126.
LARGEST_SCALE = tl.constexpr(176)


class Tile(NamedTuple):
    tokens: int
    stages: int
    programs_per_sm: int  # as many as registers and shared memory keep resident
    warps: int = 4


# For 16-bit values, and for packed ones. Only sm_90's were timed; the others were chosen from their assembly.
TILES = {
    "sm_80": (Tile(32, 3, 1), Tile(32, 3, 2)),
    "sm_90": (Tile(32, 3, 2), Tile(32, 3, 2)),
    "gfx942": (Tile(64, 1, 1), Tile(64, 2, 1)),
    "gfx950": (Tile(64, 2, 1), Tile(64, 2, 1)),
}
BITS = {"bf16": 16, "fp16": 16, "fp8": 8, "fp8_fnuz": 8, "fp8_block": 8, "mxfp4": 4}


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
        """B200 and B300 have sm_90's shared memory. Other cards take the tiles that need least."""
        other = "gfx942" if self.amd else "sm_90" if self.arch.startswith("sm_10") else "sm_80"
        return TILES.get(self.arch, TILES[other])[self.bits < 16]

    @property
    def tokens(self) -> int:
        return self.tile.tokens

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def decoder(self) -> str:
        """See planes.py."""
        if self.bits == 16 or (self.arch == "gfx950" and self.format != "fp8_fnuz"):
            return "native"
        if self.amd:
            return "portable"
        return "cvt" if self.format in ("fp8", "fp8_block") and int(self.arch[3:]) >= 89 else "ptx"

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
        if self.bits == 4:
            return 2.0 ** (LARGEST_SCALE.value - 128) if self.decoder == "ptx" else 1.0
        if self.decoder in ("native", "cvt"):
            return 1.0
        return 128.0 if self.format == "fp8_fnuz" else 256.0

    @property
    def operand(self) -> Any:
        return tl.bfloat16 if self.format in ("bf16", "mxfp4") else tl.float16

    @property
    def result(self) -> Any:
        return tl.float16 if "fp16" in (self.query, self.format) else tl.bfloat16
