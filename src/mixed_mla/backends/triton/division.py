"""How many programs a call has, and how they form crews. schedule.py says what those then do."""

from typing import Any

from .arguments import Crews, Sizes, divisor

MAX_CREW = 32  # programs: at 16 rows each, 128 heads of 4 queries in one pass


def average_rows(requests: int, queries: int, heads: int) -> int:
    """A packed q is planned for as its average request would be."""
    return max(-(-queries // requests), 1) * heads


def crews_for(programs: int, rows: int, program_rows: int) -> Crews:
    needed = -(-rows // program_rows)
    passes = -(-needed // min(MAX_CREW, programs))
    crew = -(-needed // passes)
    return Crews(programs // crew, divisor(crew))


def divide_among(
    programs: int, program_rows: int, requests: int, queries: int, heads: int, uneven: bool = False
) -> dict[str, Any]:
    """The fields of `Sizes` that share out the work. `uneven` lets the kernel choose smaller crews."""
    planned = crews_for(programs, average_rows(requests, queries, heads), program_rows)
    small = crews_for(programs, heads, program_rows) if uneven else planned
    given = {"requests": requests, "queries": queries, "heads": divisor(heads)}
    return given | {"planned": planned, "small": small}


def programs_of(sizes: Sizes) -> int:
    return max(crews.workers * crews.size.value for crews in (sizes.planned, sizes.small))
