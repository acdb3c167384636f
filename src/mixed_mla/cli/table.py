"""A benchmark's report as text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rich.table import Table

from ..bench.results import Report, geometric_mean
from .terminal import new_table, say


class Column(NamedTuple):
    header: str
    spec: str  # how to format the figure
    leaderboard: bool | None = None  # whether that suite alone shows it, or the others alone


# By the names of the figures in a report's JSON.
COLUMNS = {
    "time_us": Column("time\nµs", ",.1f"),
    "relative_time": Column("vs\nfirst", ".2f", False),
    "floor_us": Column("floor\nµs", ",.1f", True),
    "gb_per_s": Column("GB/s", ",.0f"),
    "floor_share": Column("of\nfloor", ".1%"),
    "tflops": Column("TFLOPS", ".0f", False),
    "error": Column("error", ".1e"),
    "host_us": Column("host\nµs", ".1f"),
}


def _columns(records: list[dict[str, Any]], suite: str) -> dict[str, Column]:
    """Those that have a figure to show. A CPU's rates are small, and need decimals."""
    columns = {}
    for name, column in COLUMNS.items():
        figures = [record[name] for record in records if record[name] is not None]
        if name == "time_us" or (figures and column.leaderboard in (None, suite == "leaderboard")):
            small = column.spec.endswith(".0f") and max(figures) < 10
            columns[name] = column._replace(spec=".3f") if small else column
    return columns


def _cells(record: Mapping[str, Any], columns: dict[str, Column]) -> Iterator[str]:
    for name, column in columns.items():
        if name == "time_us" and record.get("failure"):
            yield "FAILED"
        elif record.get(name) is None:
            yield ""
        else:
            flag = "!" if name == "floor_share" and record.get("below_floor") else ""
            yield flag + format(record[name], column.spec)


def _shape(record: Mapping[str, Any]) -> str:
    length = "mixed" if record["first_length"] else record["length"] + record["extra_length"]
    return f"{record['batch']} x {length}"


def _table(report: Report) -> Table:
    records, means = [report.record(result) for result in report.results], report.geometric_means()
    columns, named = _columns(records, report.suite), report.suite != "leaderboard"
    labels = ["format", "case", "batch x\nlength"] if named else ["format", "batch x length"]
    table = new_table(labels, [column.header for column in columns.values()])
    for (format, _), group in groupby(records, lambda record: (record["format"], record["baseline"])):
        for record in group:
            names = [format, record["name"], *([_shape(record)] if named else [])]
            style = "red" if record["failure"] else "yellow" if record["below_floor"] else None
            table.add_row(*names, *_cells(record, columns), style=style)
        if format in means:
            table.add_row(format, "geometric mean", *_cells(means[format], columns), style="bold")
        table.add_section()
    return table


def _peer_table(report: Report) -> Table:
    peers = list(dict.fromkeys(rival.peer for result in report.results for rival in result.rivals))
    names = (peer.replace(" ", "\n").replace("Attention-3", "\nAttn-3") for peer in peers)
    headers = ["ours\nµs", *names, "our speed\nover best\nbf16 peer"]
    table = new_table(["format", "case"], headers)

    def cells(times: Sequence[float | None]) -> list[str]:
        ours, best = times[0], times[-1]
        return [
            *(f"{time:,.1f}" if time else "" for time in times[:-1]),
            f"{best / ours:.2f}" if best and ours else "",
        ]

    for format in report.formats:
        results = report.in_format(format)
        rows = [[x.time_us, *map(x.peer_times.get, peers), report.fastest_bf16_peer(x)] for x in results]
        for result, row in zip(results, rows, strict=True):
            table.add_row(format, result.case.name, *cells(row))
        if report.suite == "leaderboard":
            means = [geometric_mean(column) for column in zip(*rows, strict=True)]
            table.add_row(format, "geometric mean", *cells(means), style="bold")
        table.add_section()
    return table


def _peer_notes(report: Report) -> Iterator[str]:
    yield "peers: µs in each one's best right setting, over pages of 64 in order, planned beforehand."
    rivals = [rival for result in report.results for rival in result.rivals]
    for peer in dict.fromkeys(rival.peer for rival in rivals):
        if errors := [rival.error or 0 for rival in rivals if rival.peer == peer and rival.time_us]:
            yield f"{peer}: errors up to {max(errors):.1e}."
    for peer, append in dict.fromkeys((rival.peer, rival.append) for rival in rivals if rival.append):
        yield f"{peer} appends with {append}."
    if report.suite == "step" and "fp8" in report.formats:
        yield "In fp8, torch quantizes the tokens for any append but vLLM's. A peer's q is quantized untimed."
    if report.suite == "cliffs":
        yield "No peer is given packed queries, empty requests or batch_invariant."
    failures = {(rival.peer, rival.setting): rival.failure for rival in rivals if rival.failure}
    for (peer, setting), failure in failures.items():
        yield f"{peer}, {setting}, was left out of some cases: {failure.splitlines()[0][:200]}"


def _notes(report: Report) -> Iterator[str]:
    results = report.results
    yield f"time: {report.method}."
    if any(result.floor_us for result in results):
        yield "floor: the time of only reading the same bytes, measured the same way."
    yield "error: relative L2 against float64, in the worst request."
    if any(result.host_us for result in results):
        yield "host: the median wall time to queue one call."
    if report.suite != "leaderboard":
        yield "vs first: time as a multiple of that of the first row in its group."
    if report.suite == "models":
        yield "Pages are shuffled, and hold 64 tokens. Widths are latent + rotary, with 16 heads."
        yield "fp8_v4: queries x heads, over a window and the top k of a second cache, with sinks."
    if report.suite == "serving":
        yield "Pages are shuffled, and hold 64 tokens unless a row says otherwise. Sparse has 128 heads."
    if any(result.case.fp8_query for result in results):
        yield "fp8 q: with so many heads, the query is given in fp8. Errors are against its values."
    if report.suite == "cliffs":
        yield "Shuffled pages of 64, and 128 heads; the long request and the last group have 16."
    if report.suite == "step":
        yield "Figures are for one layer's append and decode: 16 heads, its own cache, shuffled pages of 64."
    if case := next((result.case for result in results if result.case.first_length), None):
        yield f"mixed: one request of {case.first_length} tokens among {case.batch - 1} of {case.length}."
    if any(result.below_floor for result in results):
        yield "!: below the floor by more than noise. Do not trust it; was other work running?"


def heading(report: Report) -> str:
    backends = dict.fromkeys(result.backend for result in report.results if result.backend)
    names = "mixed-mla", "torch", *(("rocm", "triton") if "rocm" in report.versions else ())
    parts = [f"{name} {report.versions[name]}" for name in names if name in report.versions]
    return ", ".join([*parts, *(f"{backend} back end" for backend in backends)])


def show(report: Report) -> None:
    say(f"{report.device}: {heading(report)}", "", style="bold")
    say(_table(report), "")
    say(*_notes(report), style="dim")
    if any(result.rivals for result in report.results):
        say("", _peer_table(report), "")
        say(*_peer_notes(report), style="dim")
    for result in report.results:
        if result.failure:
            say(f"{result.case.format}, {result.case.name} failed: {result.failure}", style="red")
