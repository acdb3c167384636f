"""`mixed-mla check`."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from rich.text import Text

from .. import api
from ..bench.runner import FAILURES, backend_for, judge, left_to_others, reason_of
from ..formats import FORMATS
from ..runtime import dispatch
from ..testing import TOLERANCE, Problem, make_problem, relative_error
from . import machine
from .terminal import new_table, say, track

HELP = "test a back end, in every format, layout and option, against the float64 reference"

LENGTHS = (0, 1, 63, 65, 300, 2500)  # nothing, either side of a tile, and enough to split
# Each layout gets another number of query rows, since kernels are shaped by it.
LAYOUTS: dict[str, dict[str, Any]] = {
    "ragged": {"heads": 16},
    "paged": {"heads": 128, "page_size": 64},
    "page_list": {"heads": 16, "q_len": 2, "page_size": 1},
    "sparse": {"heads": 64},
}
# For a back end that no card has run: many tiles for every program, and calls enough for a race to show.
LONG, REPEATS = (200_001, *range(1000, 20_000, 397)), 20
TESTS = (*LAYOUTS, "narrowest", "options", "quantize")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    machine.add_backend_option(parser)


def _problem(format: str, test: str, device: torch.device) -> Problem:
    make = partial(make_problem, format, LENGTHS, device=device)
    if test == "long":
        return make_problem(format, LONG, layout="paged", device=device)
    if test in LAYOUTS:
        return make(layout=test, **LAYOUTS[test])
    if test == "narrowest":
        latent, rotary = min(FORMATS[format].holds)
        return make(layout="paged", latent=latent, rotary=rotary)
    problem, drafts = make(layout="paged", heads=8, q_len=4), torch.arange(4, device=device)
    problem.sinks, problem.extra = torch.linspace(-2, 8, 8, device=device), make(seed=1)
    problem.mask = ((drafts == 0) | (drafts == drafts[:, None])).repeat(len(LENGTHS), 1, 1)
    return problem


def _quantize_error(format: str, device: torch.device, backend: str | None) -> float:
    """A round trip through the back end, against the format's definition."""
    encoding = FORMATS[format]
    values = torch.randn(100, encoding.widths.total, generator=torch.Generator().manual_seed(0))
    cache = api.quantize(values.to(device), format, backend=backend)
    scale = None if cache.scales is None else cache.scales.cpu()
    data, block_scales = encoding.encode(values, scale)
    want = encoding.decode(data, scale if block_scales is None else block_scales, torch.float64)
    return relative_error(api.dequantize(cache, dtype=torch.float32, backend=backend).cpu(), want)


def _coverage(tested: dict[str | None, list[str]]) -> Iterator[str]:
    """From the cases that each back end decoded."""
    names = sorted(filter(None, tested), key=lambda name: -len(tested[name]))
    for name in names:
        cases = "" if name == names[0] else f", in its place, for {', '.join(tested[name])}"
        yield f"Tested the {name} back end{cases}."


def _decode_error(problem: Problem, test: str, backend: str | None) -> float:
    out = problem.decode(backend=backend)
    for _ in range(REPEATS if test == "long" else 0):
        if not torch.equal(problem.decode(backend=backend), out) and out.isfinite().all():
            raise RuntimeError("the same call gave other bits, which points to a race")
    return problem.error(out)


def _check(device: torch.device, backend: str | None) -> int:
    untried = backend in dispatch.OPT_IN
    formats = dispatch.load(backend).SERVES.formats if backend and untried else tuple(FORMATS)
    tests = (*TESTS, "long") if untried else TESTS
    cells, failures = {}, []
    tested: dict[str | None, list[str]] = defaultdict(list)  # decode may pick another where one declines
    for format, test in track(list(product(formats, tests)), " ".join):
        try:
            if test == "quantize":
                error = _quantize_error(format, device, backend)
            elif left_to_others(problem := _problem(format, test, device), backend):
                continue
            else:
                tested[backend_for(problem, backend)].append(f"{format} {test}")
                error = _decode_error(problem, test, backend)
            failure = judge(error)
        except FAILURES as raised:
            failure = reason_of(raised)
        cells[format, test] = Text("FAILED", "red") if failure else Text(f"{error:.1e}")
        if failure:
            failures.append(f"{format}, {test} failed: {failure}")

    table = new_table(["format"], tests)
    for format in formats:
        table.add_row(format, *(cells.get((format, test), "declined") for test in tests))
    legend = ["narrowest: the format's least widths. options: sinks, a tree mask and a second cache."]
    legend += [f"long: {sum(LONG):,} tokens, with the same bits in {REPEATS} more calls."] * untried
    say("", table, "", *legend, *_coverage(tested))
    if failures:
        say(*failures, f"{len(failures)} of {len(cells)} checks failed.", style="red")
        return 1
    say(f"All {len(cells)} checks passed: no error is above {TOLERANCE:.0e}.", style="green")
    return 0


def run(arguments: argparse.Namespace) -> int:
    device = machine.choose_device(arguments.backend)
    if device.type == "cpu":
        say(f"{machine.why_cpu(arguments.backend)}, so this checks the CPU back end.")
    say(f"Relative L2 error against float64, on {machine.name_of(device)}", style="bold")
    say(", ".join(map(" ".join, machine.versions().items())))
    return max([_check(device, backend) for backend in machine.backends_on(device, arguments.backend)])
