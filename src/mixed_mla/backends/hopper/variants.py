"""Which compilation of the decode kernel serves a call, and on how many blocks."""

from pathlib import Path
from typing import NamedTuple

from ...formats import Format
from ..contract import Spec
from ..cuda import codec
from ..cuda.jit import Variant

SOURCES = Path(__file__).parent / "csrc"
THREADS = 512  # three warpgroups compute, one copies
ROWS = (16, 32, 64)  # query rows that a block can take: the N of wgmma
SHARED_BYTES = 227 << 10  # all that a block can have
MAX_CREW = 32  # blocks: 128 heads of 16 queries in one pass
EXTENDING = {"sinks": "SINKS", "mask": "MASKED", "extra": "EXTRA"}  # options that add to the arguments
COMPILED = EXTENDING | {"batch_invariant": "INVARIANT"}  # so that they cost other calls nothing


def variant(format: Format, mode: str, rows: int, options: frozenset[str] = frozenset()) -> Variant:
    """Neither the batch size nor a length is among what a kernel is compiled for."""
    defines = codec.defined(format.widths) | {
        "MODE": mode.upper(),
        "ROWS": rows,
        "SHARED_BYTES": SHARED_BYTES,
        **{name: int(option in options) for option, name in COMPILED.items()},
        "PARAMETER": "Extended" if options & EXTENDING.keys() else "Arguments",
        "FORMAT_FILE": f'"formats/{format.name}.cuh"',
        # Its description, which csrc/formats/common.cuh explains.
        "TOKEN_BYTES": format.token_bytes,
        "SEPARABLE_BYTES": format.rotary_bytes if format.separable else 0,
        "CODED": format.coded,
        "ELEMENT_BITS": format.element.bits,
        "ONE_SCALE": int(format.one_scale),
        "BLOCK": format.blocks.size if format.blocks else 0,
        "SCALE_BYTES": format.scale_bytes,
        "SCALES_APART": int(format.scales_apart),
    }
    return Variant(SOURCES, "decode", "sm_90a", tuple(defines.items()))


class Grid(NamedTuple):
    """The terms are those of csrc/schedule.cuh."""

    crew: int
    workers: int
    team: int
    each: int


class Plan(NamedTuple):
    rows: int
    grid: Grid
    narrow: Grid  # which the kernel takes instead if most requests of a packed q have too few rows for `grid`

    @property
    def blocks(self) -> int:
        return max(self.grid.workers * self.grid.crew, self.narrow.workers * self.narrow.crew)


def _grid(needed: int, requests: int, sms: int, invariant: bool) -> Grid:
    """For requests whose rows fill `needed` blocks."""
    passes = -(-needed // min(MAX_CREW, sms))
    crew = -(-needed // passes)
    workers = sms // crew
    return Grid(crew, workers, 1 if invariant else workers // requests or 1, -(-requests // workers))


def plan(spec: Spec, requests: int, queries: int, sms: int) -> Plan:
    invariant = "batch_invariant" in spec.options
    # A packed q is served as its average request would be. But a row's bits depend on the rows beside it in
    # a block, so batch invariance rules the average out.
    rows = spec.heads * (1 if invariant and not spec.q_len else -(-queries // requests) or 1)
    for block_rows in ROWS:
        if block_rows >= rows:
            break
    needed, least = -(-rows // block_rows), -(-spec.heads // block_rows)
    grid = _grid(needed, requests, sms, invariant)
    narrow = grid if spec.q_len or least == needed else _grid(least, requests, sms, invariant)
    return Plan(block_rows, grid, narrow)
