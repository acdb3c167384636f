"""Which compilation of a kernel serves a call, and on how many blocks."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ...formats import FORMATS
from ...spec import Spec
from .jit import Variant

THREADS = 512  # three warpgroups compute, one copies
ROWS = (16, 32, 64)  # query rows that a block can take: the N of wgmma
MODES = ("CONTIGUOUS", "PAGES", "SLOTS")
SHARED_BYTES = 227 << 10  # all that a block can have
MAX_CREW = 32  # blocks: 128 heads of 16 queries in one pass
MERGE = Variant("merge")


def _up(count: int, size: int) -> int:
    return -(-count // size)


def _format(name: str) -> tuple[str, str]:
    return "FORMAT", name.title().replace("_", "")


def codec(kernel: str, format: str) -> Variant:
    return Variant(kernel, (_format(format),))


class Shape(NamedTuple):
    """All that a decode kernel is compiled for. Neither the batch size nor a length is among it."""

    format: str
    mode: str
    rows: int

    @property
    def variant(self) -> Variant:
        sizes = ("ROWS", self.rows), ("SHARED_BYTES", SHARED_BYTES)
        return Variant("decode", (_format(self.format), ("MODE", self.mode), *sizes))


def every_variant() -> Iterator[Variant]:
    for shape in product(FORMATS, MODES, ROWS):
        yield Shape(*shape).variant
    for kernel, format in product(("append", "gather"), FORMATS):
        yield codec(kernel, format)
    yield MERGE


class Grid(NamedTuple):
    """The terms are those of csrc/schedule.cuh."""

    shape: Shape
    requests: int
    crew: int
    workers: int
    team: int
    each: int

    @property
    def teams(self) -> int:
        return _up(self.requests, self.each)

    @property
    def blocks(self) -> int:
        return self.workers * self.crew


def plan(spec: Spec, sms: int) -> Grid:
    requests = spec.requests
    # A packed q is served as its average request would be. But a row's bits depend on the rows beside it in
    # a block, so batch invariance rules the average out.
    q_len = 1 if spec.q_indptr and spec.batch_invariant else max(_up(spec.queries, requests), 1)
    rows = q_len * spec.heads
    block_rows = next((size for size in ROWS if size >= rows), ROWS[-1])
    shape = Shape(spec.pool.format.name, spec.layout.mode.upper(), block_rows)
    needed = _up(rows, block_rows)
    crew = _up(needed, _up(needed, min(MAX_CREW, sms)))
    workers = sms // crew
    team = 1 if spec.batch_invariant else max(workers // requests, 1)
    return Grid(shape, requests, crew, workers, team, _up(requests, workers))
