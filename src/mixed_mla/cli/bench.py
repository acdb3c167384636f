"""`mixed-mla bench`."""

import argparse
import importlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..bench import cases, timing
from ..bench.cases import Case, Shape
from ..bench.results import Report
from ..bench.runner import Runner
from ..facts import MAX_COUNT, MAX_LENGTH, either
from ..formats import FORMATS
from . import machine, plot, table
from .terminal import UsageError, say, track

HELP = "check decode, then time it against a kernel that only reads the same bytes"


def _shape(text: str) -> Shape:
    match = re.fullmatch(r"(\d+)x(\d+)", text)
    batch, length = map(int, match.groups()) if match else (0, 0)
    if not batch or not length:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected BATCHxLENGTH, both above 0, as in 32x8192")
    if length > MAX_LENGTH or batch * length >= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text} has more tokens than decode can address")
    return batch, length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        choices=("leaderboard", "serving"),
        default="leaderboard",
        help="leaderboard (default): 8 shapes, 16 heads; serving: paging, skew, heads, q_len and top-k",
    )
    parser.add_argument(
        "--shapes", nargs="+", type=_shape, metavar="BATCHxLENGTH", help="run these in place of the 8 shapes"
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=list(FORMATS),
        metavar="FORMAT",
        help=f"any of {either(FORMATS)} (default: {' '.join(cases.FORMATS)})",
    )
    machine.add_backend_option(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"also draw them, as {either(plot.SUFFIXES)}; needs matplotlib",
    )


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{option} cannot write {path}: {error.strerror or error}.") from None


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Finds before the run what would lose its results, and leaves the files as they were."""
    if plot_path:
        if plot_path.suffix.lower() not in plot.SUFFIXES:
            raise UsageError(f"--plot is {plot_path}; expected a name that ends in {either(plot.SUFFIXES)}.")
        if plot_path == json_path:
            raise UsageError(f"--json and --plot both name {plot_path}; expected two files.")
        try:
            importlib.import_module("matplotlib.figure")
        except ImportError:
            raise UsageError("--plot needs matplotlib. Install it: pip install 'mixed-mla[plot]'") from None
    for option, path in ("--json", json_path), ("--plot", plot_path):
        if path:
            with _writing(option, path):
                existed = path.is_symlink() or path.exists()
                path.open("ab").close()
                if not existed:
                    path.unlink()


def _cases(arguments: argparse.Namespace, on_cpu: bool) -> list[Case]:
    formats = list(dict.fromkeys(arguments.formats or ()))
    if arguments.suite == "serving":
        return cases.serving(formats, cases.CPU_SHRINK if on_cpu else 1)
    shapes = arguments.shapes or (cases.CPU_SHAPES if on_cpu else cases.LEADERBOARD_SHAPES)
    return cases.leaderboard(list(dict.fromkeys(shapes)), formats)


def run(arguments: argparse.Namespace) -> int:
    if arguments.shapes and arguments.suite == "serving":
        raise UsageError("--shapes does not go with --suite serving, which has its own.")
    _check_outputs(arguments.json, arguments.plot)
    device = machine.choose_device(arguments.backend)
    on_cpu = device.type == "cpu"
    if on_cpu:
        smaller = "" if arguments.shapes else ", with smaller shapes that suit it"
        say(f"{machine.why_cpu(arguments.backend)}, so this runs on the CPU{smaller}.")

    runner = Runner(device, arguments.backend)
    chosen = track(_cases(arguments, on_cpu), lambda case: f"{case.format}, {case.name}")
    results = [runner.run(case) for case in chosen]
    report = Report(
        arguments.suite, machine.name_of(device), machine.versions(), timing.method(device), results
    )

    table.show(report)
    if arguments.json:
        with _writing("--json", arguments.json):
            arguments.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    if arguments.plot:
        with _writing("--plot", arguments.plot):
            plot.save(report, arguments.plot)
    return 1 if any(result.failure for result in results) else 0
