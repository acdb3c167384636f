"""`mixed-mla bench --submission`."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..bench import submission, timing
from ..bench.cases import Shape
from ..bench.results import json_error
from ..bench.submission import Entry
from ..testing import TOLERANCE
from . import files, machine
from .terminal import new_table, say, track

NOTES = (
    "cache, query: the inputs whose float64 answer is nearest to the file's.",
    f"error: relative L2 against that answer, in the worst request. Ours stays within {TOLERANCE:.0e}.",
    "leaderboard: 95% of the elements are within 0.1 of the answer for the fp8 query and cache.",
    "tokens: each is made a dominant key in turn, and counts if it comes back.",
    "ours: mixed_mla.compat.gpumode, on the same cache.",
)


def _cells(entry: Entry) -> list[str]:
    if entry.failure:
        return ["FAILED"]
    return [
        f"{entry.cache}",
        f"{entry.query}",
        f"{entry.error:.1e}",
        "passes" if entry.accepted else "FAILS",
        f"{entry.lost_tokens:,} LOST" if entry.lost_tokens else "all count",
        f"{entry.time_us:,.1f}",
        f"{entry.ours_us:,.1f}",
    ]


def _show(path: Path, entries: Sequence[Entry], device: torch.device) -> None:
    table = new_table(
        ["batch x length", "cache", "query"], ["error", "leaderboard", "tokens", "µs", "ours, µs"]
    )
    for entry in entries:
        table.add_row(f"{entry.batch} x {entry.length}", *_cells(entry), style=None if entry.right else "red")
    if not any(entry.failure for entry in entries):
        means = (
            statistics.geometric_mean(getattr(x, name) for x in entries) for name in ("time_us", "ours_us")
        )
        table.add_row("geometric mean", *[""] * 5, *(f"{mean:,.1f}" for mean in means), style="bold")
    say(f"{machine.name_of(device)}: {path}", "", style="bold")
    say(table, "")
    say(f"µs: {timing.method(device)}.", *NOTES, style="dim")
    say(*(f"{x.batch} x {x.length} failed: {x.failure}" for x in entries if x.failure), style="red")


def _record(path: Path, entries: Sequence[Entry], device: torch.device) -> dict[str, Any]:
    return {
        "submission": str(path),
        "device": machine.name_of(device),
        "versions": machine.versions(),
        "method": timing.method(device),
        "results": [asdict(x) | {"error": json_error(x.error), "right": x.right} for x in entries],
    }


def run(
    path: Path, shapes: Sequence[Shape], device: torch.device, backend: str | None, json_path: Path | None
) -> bool:
    """Whether the file is right on every shape."""
    with closing(submission.run(path, shapes, device, backend)) as coming:
        entries = [next(coming) for _ in track(shapes, lambda shape: f"{shape[0]} x {shape[1]}")]
    try:
        if json_path:
            files.write_json(json_path, _record(path, entries, device))
    finally:
        _show(path, entries, device)
    return all(entry.right for entry in entries)
