"""A benchmark's report as a picture: for each case and format, its time and its share of the floor."""

import io
from typing import Any

from ..bench.results import Report, Result
from .table import heading

SUFFIXES = (".png", ".svg", ".pdf")
# From Okabe and Ito's palette and Tol's, which colour-blind readers can tell apart.
COLOURS = {
    "bf16": "#0072B2",
    "fp16": "#56B4E9",
    "fp8": "#E69F00",
    "fp8_fnuz": "#D55E00",
    "fp8_block": "#CC79A7",
    "fp8_block_fnuz": "#882255",
    "fp8_v4": "#999933",
    "int6": "#332288",
    "mxfp4": "#009E73",
    "mxfp4_16": "#117733",
}
MARKERS = {"FlashMLA": "o", "FlashMLA a8w8": "s", "FlashInfer": "D", "FlashAttention-3": "v", "PyTorch": "^"}
INK, FAINT = "#222222", "#666666"
BAR_INCHES = 0.16


def _place(report: Report) -> tuple[list[tuple[float, Result]], dict[str, float]]:
    """Each result's row, counted in bars from the top, and the middle of each case's group of bars."""
    bars: list[tuple[float, Result]] = []
    middles, top = {}, 0.0
    for name in dict.fromkeys(result.case.name for result in report.results):
        group = [result for result in report.results if result.case.name == name]
        bars += [(top + row, result) for row, result in enumerate(group)]
        middles[name] = top + (len(group) - 1) / 2
        top += len(group) + 0.8
    return bars, middles


def _bar(axes: Any, row: float, value: float, format: str, label: str, at: float | None = None) -> None:
    """The label follows the bar, or lies in it from `at`."""
    axes.barh(row, value, height=0.88, color=COLOURS[format])
    colour = "white" if at else INK
    axes.annotate(
        label, (at or value, row), (4, -0.5), textcoords="offset points", va="center", size=8, color=colour
    )


def _draw_times(axes: Any, bars: list[tuple[float, Result]]) -> None:
    """On a log scale that starts at half the shortest time."""
    from matplotlib.ticker import LogLocator

    times = [time for _, result in bars for time in (result.time_us, result.floor_us) if time] or [1.0]
    peers = [(row, *each) for row, result in bars for each in result.peer_times.items()]
    times += [time for _, _, time in peers]
    for row, peer, time in peers:
        axes.plot(time, row, MARKERS[peer], ms=4.5, color=INK, mfc="white", zorder=3)
    axes.set(xscale="log", xlim=(min(times) / 2, max(times) * 2), xlabel="time per call, µs (log scale)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(times) < 300 * min(times) else (1,)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    for row, result in bars:
        if result.time_us is None:
            axes.text(min(times) / 1.9, row, f"{result.case.format} failed", va="center", size=8, color="red")
            continue
        _bar(
            axes,
            row,
            result.time_us,
            result.case.format,
            f"{result.time_us:,.1f}",
            min(times) / 2 if peers else None,
        )
        if result.floor_us:
            axes.vlines(result.floor_us, row - 0.44, row + 0.44, color=INK, linewidth=1.4)


def _draw_shares(axes: Any, bars: list[tuple[float, Result]]) -> None:
    widest = max(1.0, *(result.floor_share or 0 for _, result in bars))
    axes.set(xlim=(0, 1.12 * widest), xlabel="share of the floor's bandwidth", xticks=(0, 0.25, 0.5, 0.75, 1))
    axes.xaxis.set_major_formatter("{x:.0%}")
    for row, result in bars:
        if result.floor_share:
            _bar(axes, row, result.floor_share, result.case.format, f"{result.floor_share:.0%}")


def _legend(figure: Any, report: Report) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    means = report.geometric_means()
    handles: list[Any] = []
    for format in report.formats:
        mean = means.get(format, {}).get("time_us")
        label = f"{format}: geometric mean {mean:,.1f} µs" if mean else format
        handles.append(Patch(color=COLOURS[format], label=label))
    if any(result.floor_us for result in report.results):
        label = "floor: only reading the bytes"
        handles.append(Line2D([], [], color=INK, marker="|", ms=9, mew=1.4, linestyle="", label=label))
    for peer in dict.fromkeys(peer for result in report.results for peer in result.peer_times):
        handles.append(
            Line2D([], [], color=INK, marker=MARKERS[peer], ms=4.5, mfc="white", linestyle="", label=peer)
        )
    columns = len(handles) if len(handles) <= 4 or not means else 4
    figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False, fontsize=9, handlelength=1
    )


def draw(report: Report, suffix: str) -> bytes:
    from matplotlib.figure import Figure

    bars, middles = _place(report)
    last_row = bars[-1][0]
    figure = Figure(figsize=(10, 2 + BAR_INCHES * last_row), layout="constrained")
    times, shares = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    _draw_times(times, bars)
    _draw_shares(shares, bars)
    times.set(yticks=list(middles.values()), yticklabels=list(middles), ylim=(last_row + 1, -1))
    if report.suite == "leaderboard":
        times.set_ylabel("batch x length, 16 heads")
    for axes in times, shares:
        axes.set_axisbelow(True)
        axes.grid(axis="x", color="#E4E4E4")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"MLA decode on {report.device}", x=0.01, ha="left", size=14, weight="bold", color=INK)
    times.set_title(heading(report), loc="left", size=9, color=FAINT)
    _legend(figure, report)
    file = io.BytesIO()
    figure.savefig(file, format=suffix[1:], dpi=150, bbox_inches="tight", pad_inches=0.15)
    return file.getvalue()
