"""How many programs a call has, and how they form crews. schedule.py says what those then do."""

from typing import Any

from .arguments import Sizes, divisor
from .shapes import ROWS

MAX_CREW = 32  # programs: 128 heads of 4 queries in one pass


def divide_among(programs: int, requests: int, queries: int, heads: int) -> dict[str, Any]:
    """The fields of `Sizes` that share out the work. A packed q is served as its average request would be."""
    rows = max(-(-queries // requests), 1) * heads
    needed = -(-rows // ROWS.value)
    passes = -(-needed // min(MAX_CREW, programs))
    crew = -(-needed // passes)
    workers = programs // crew
    given = {"requests": requests, "queries": queries, "heads": divisor(heads)}
    return given | {"workers": workers, "crew": divisor(crew), "team": workers // requests}


def programs_of(sizes: Sizes) -> int:
    return sizes.workers * sizes.crew.value
