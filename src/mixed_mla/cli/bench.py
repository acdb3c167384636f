"""`mixed-mla bench`."""

import argparse
import importlib
import os
import re
from pathlib import Path

import torch

from ..bench import cases, peers, timing
from ..bench.cases import Shape
from ..bench.results import Report
from ..bench.runner import Runner
from ..data.facts import MAX_COUNT, MAX_LENGTH, either
from ..formats import FORMATS
from . import files, machine, plot, submission, table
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
        choices=("leaderboard", *cases.SUITES),
        default="leaderboard",
        help="leaderboard (default): 8 shapes, 16 heads; serving: paging, skew, heads, fp8 q and top-k; "
        "models: every width, tree drafts, sinks and DeepSeek-V4; cliffs: uneven and padded batches, "
        f"batch_invariant, holes and busy SMs; step: append and decode in a graph of {cases.LAYERS} layers",
    )
    parser.add_argument(
        "--shapes", nargs="+", type=_shape, metavar="BATCHxLENGTH", help="run these in place of the 8 shapes"
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=list(FORMATS),
        metavar="FORMAT",
        help=f"any of {either(FORMATS)} (default: {' '.join(cases.FORMATS)}; for leaderboard and serving, "
        f"{' '.join(cases.SMALL)} too; for cliffs, fp8)",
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
        help="also time FlashMLA, FlashInfer, FlashAttention-3 and PyTorch, where they are installed",
    )
    machine.add_backend_option(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"also draw them, as {either(plot.SUFFIXES)}; needs matplotlib",
    )


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in plot.SUFFIXES:
        raise UsageError(f"--plot is {path}; expected a name that ends in {either(plot.SUFFIXES)}.")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise UsageError("--plot needs matplotlib. Install it: pip install 'mixed-mla[plot]'") from None
    files.check_writable("--plot", path)


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.shapes and arguments.suite in cases.SUITES:
        raise UsageError(f"--shapes does not go with --suite {arguments.suite}, which has its own.")
    if path := arguments.submission:
        others = {
            f"--suite {arguments.suite}": arguments.suite in cases.SUITES,
            "--formats": arguments.formats,
            "--plot": arguments.plot,
            "--peers": arguments.peers,
        }
        for option, given in others.items():
            if given:
                raise UsageError(f"{option} does not go with --submission.")
        if path.suffix != ".py" or not os.path.isfile(path):
            raise UsageError(f"--submission is {path}; expected a Python file.")
    files.check_distinct({"--json": arguments.json, "--plot": arguments.plot, "--submission": path})
    if arguments.plot:
        _check_plot(arguments.plot)
    if arguments.json:
        files.check_writable("--json", arguments.json)


def _run_suite(
    arguments: argparse.Namespace, shapes: list[Shape], device: torch.device, backend: str | None
) -> Report:
    formats = list(dict.fromkeys(arguments.formats or ()))
    if arguments.suite in cases.SUITES:
        chosen = cases.SUITES[arguments.suite](formats, cases.CPU_SHRINK if device.type == "cpu" else 1)
    else:
        chosen = cases.leaderboard(shapes, formats)
    if device.type == "cpu" and any(case.busy_sms for case in chosen):
        say("A CPU has no SMs to keep busy, so that case is left out.")
        chosen = [case for case in chosen if not case.busy_sms]
    if arguments.peers and (absent := [peer for peer in peers.MODULES if peers.find(peer) is None]):
        say(f"Not installed, and so left out: {', '.join(absent)}.")
    runner = Runner(device, backend, arguments.peers)
    tried = [runner.run(case) for case in track(chosen, lambda case: f"{case.format}, {case.name}")]
    results = [result for result in tried if result]
    if not results and arguments.backend:
        raise UsageError(f"--backend {backend} declines every case. `mixed_mla.explain` says why.")
    if left := len(tried) - len(results):
        say(f"The {backend} back end declines {left} of the {len(tried)} cases, which are left out.")
    method = timing.method(device, chosen[0].layers)
    return Report(arguments.suite, machine.name_of(device), machine.versions(), method, results)


def _publish(arguments: argparse.Namespace, reports: list[Report]) -> None:
    """Shows the last. The JSON has the first, and any others under "opt_in". The plot is of the first."""
    first, *others = reports
    try:  # the files first: a pager can hold the table up for good
        if arguments.json:
            more = {"opt_in": [report.as_json() for report in others]} if others else {}
            files.write_json(arguments.json, first.as_json() | more)
        if arguments.plot:
            files.write("--plot", arguments.plot, plot.draw(first, arguments.plot.suffix.lower()))
    finally:
        if reports[-1].results:
            table.show(reports[-1])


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
        passed = submission.run(arguments.submission, shapes, device, arguments.backend, arguments.json)
        return 0 if passed else 1
    reports: list[Report] = []
    for backend in machine.backends_on(device, arguments.backend):
        if reports:  # shown before the next runs, since a kernel's fault can end the process
            table.show(reports[-1])
            say("")
        reports.append(_run_suite(arguments, shapes, device, backend))
    _publish(arguments, reports)
    return 1 if any(result.failure for report in reports for result in report.results) else 0
