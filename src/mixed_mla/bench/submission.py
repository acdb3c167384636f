"""Checks and times a leaderboard file. It runs in a process of its own, which it may crash or silence."""

import importlib.util
import multiprocessing
import sys
import traceback
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

import torch

from .. import compat
from ..compat import gpumode
from . import streams, timing
from .cases import Shape
from .runner import judge
from .task import HEADS, Task


@dataclass
class Entry:
    batch: int
    length: int
    failure: str | None = None  # why there are no figures
    cache: str | None = None  # with the next, the inputs whose float64 answer is nearest to the file's
    query: str | None = None
    error: float | None = None  # the worst request's, against that answer
    accepted: bool | None = None  # by the leaderboard's rule
    lost_tokens: int | None = None
    time_us: float | None = None
    ours_us: float | None = None  # on the same cache

    @property
    def right(self) -> bool:
        return self.error is not None and judge(self.error) is None and not self.lost_tokens


def _folders(path: Path) -> list[str]:
    """Where the files beside it lie: beside a link, then beside what that leads to."""
    return [str(path.parent), str(path.resolve().parent)]


def _is_other_module(spec: ModuleSpec | None, path: Path) -> bool:
    """A bare folder has a spec too, but no origin."""
    return spec is not None and spec.origin not in (None, str(path))


def _load(path: Path) -> gpumode.Kernel:
    if not _is_other_module(PathFinder.find_spec("task", _folders(path)), path):
        task = sys.modules["task"] = ModuleType("task")
        vars(task).update(input_t=gpumode.Data, output_t=torch.Tensor)
    if not _is_other_module(importlib.util.find_spec("aiter"), path):
        compat.install("aiter")
    taken = _is_other_module(PathFinder.find_spec("submission", _folders(path)), path)
    spec = importlib.util.spec_from_file_location("_submission" if taken else "submission", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.custom_kernel


def _measure(kernel: gpumode.Kernel, shape: Shape, device: torch.device, backend: str | None) -> Entry:
    task = Task(*shape, device)
    data = task.data(task.q.clone())
    task.answers  # noqa: B018 (before the file can change its inputs)
    out = kernel(data)
    if not isinstance(out, torch.Tensor) or out.shape != (task.batch, HEADS, 512):
        got = tuple(out.shape) if isinstance(out, torch.Tensor) else type(out).__name__
        return Entry(
            *shape, f"custom_kernel returned {got}; expected a tensor of {(task.batch, HEADS, 512)}."
        )
    (cache, query, error), accepted = task.closest(out), task.accepts(out)
    lost = task.lost_tokens(kernel)
    ours = gpumode.make_kernel(cache, backend=backend)
    times = [timing.microseconds(partial(each, data), device) for each in (kernel, ours)]
    return Entry(*shape, None, cache, query, error, accepted, lost, *times)


def _where(failure: Exception, path: Path) -> str:
    """The last line that ran of the file, or of one beside it."""
    for frame in reversed(traceback.extract_tb(failure.__traceback__)):
        file = Path(frame.filename)
        if str(file.parent) in _folders(path):
            return f" (line {frame.lineno})" if file == path else f" ({file.name}, line {frame.lineno})"
    return ""


def _work(
    path: Path, shapes: Sequence[Shape], device: torch.device, backend: str | None, pipe: Connection
) -> None:
    sys.path[:0] = _folders(path)
    kernel = None
    with streams.forgiving():  # the file may print
        for shape in shapes:
            try:
                kernel = kernel or _load(path)
                pipe.send(_measure(kernel, shape, device, backend))
            except Exception as failure:
                pipe.send(Entry(*shape, f"{type(failure).__name__}{_where(failure, path)}: {failure}"))


def run(
    path: Path, shapes: Sequence[Shape], device: torch.device, backend: str | None
) -> Generator[Entry, None, None]:
    """An entry for each shape, as they come."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(path.absolute(), shapes, device, backend, theirs))
    child.start()
    theirs.close()
    try:
        for shape in shapes:
            try:
                yield ours.recv()
            except EOFError:
                child.join()
                yield Entry(*shape, f"its process ended with status {child.exitcode}.")
    finally:
        child.kill()
        child.join()
