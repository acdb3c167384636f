"""`mixed-mla bench`."""

import argparse
import importlib
import re
from pathlib import Path

import torch

from ..bench import cases, peers, timing
from ..bench.cases import Shape
from ..bench.results import Report
from ..bench.runner import Runner
from ..facts import MAX_COUNT, MAX_LENGTH, either
from ..formats import FORMATS
from . import machine, plot, submission, table
from .terminal import UsageError, check_writable, say, track, write_json, writing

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
    parser.add_argument(
        "--submission",
        type=Path,
        metavar="FILE",
        help="check and time a leaderboard file beside ours; runs its code",
    )
    parser.add_argument(
        "--peers",
        action="store_true",
        help="also time FlashMLA, FlashInfer and PyTorch, where they are installed",
    )
    machine.add_backend_option(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"also draw them, as {either(plot.SUFFIXES)}; needs matplotlib",
    )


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
            check_writable(option, path)


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.shapes and arguments.suite == "serving":
        raise UsageError("--shapes does not go with --suite serving, which has its own.")
    if path := arguments.submission:
        others = {
            "--suite serving": arguments.suite == "serving",
            "--formats": arguments.formats,
            "--plot": arguments.plot,
            "--peers": arguments.peers,
        }
        for option, given in others.items():
            if given:
                raise UsageError(f"{option} does not go with --submission.")
        if path.suffix != ".py" or not path.is_file():
            raise UsageError(f"--submission is {path}; expected a Python file.")
        if arguments.json and arguments.json.resolve() == path.resolve():
            raise UsageError(f"--json and --submission both name {path}; expected two files.")
    _check_outputs(arguments.json, arguments.plot)


def _run_suite(arguments: argparse.Namespace, shapes: list[Shape], device: torch.device) -> Report:
    formats = list(dict.fromkeys(arguments.formats or ()))
    if arguments.suite == "serving":
        chosen = cases.serving(formats, cases.CPU_SHRINK if device.type == "cpu" else 1)
    else:
        chosen = cases.leaderboard(shapes, formats)
    if arguments.peers and (absent := [peer for peer in peers.MODULES if peers.find(peer) is None]):
        say(f"Not installed, and so left out: {', '.join(absent)}.")
    runner = Runner(device, arguments.backend, arguments.peers)
    results = [runner.run(case) for case in track(chosen, lambda case: f"{case.format}, {case.name}")]
    return Report(
        arguments.suite, machine.name_of(device), machine.versions(), timing.method(device), results
    )


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    device = machine.choose_device(arguments.backend)
    on_cpu = device.type == "cpu"
    if on_cpu:
        smaller = "" if arguments.shapes else ", with smaller shapes that suit it"
        say(f"{machine.why_cpu(arguments.backend)}, so this runs on the CPU{smaller}.")
    shapes = list(
        dict.fromkeys(arguments.shapes or (cases.CPU_SHAPES if on_cpu else cases.LEADERBOARD_SHAPES))
    )

    if arguments.submission:
        passed, record = submission.run(arguments.submission, shapes, device, arguments.backend)
    else:
        report = _run_suite(arguments, shapes, device)
        table.show(report)
        passed, record = not any(result.failure for result in report.results), report.as_json()
    if arguments.json:
        write_json(arguments.json, record)
    if arguments.plot:
        with writing("--plot", arguments.plot):
            plot.save(report, arguments.plot)
    return 0 if passed else 1
