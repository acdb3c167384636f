"""The leaderboard's entry point, as `mixed-mla export` writes it."""

from functools import cache
from typing import Any

import torch
import triton

from ..triton.jit import Launch, describe
from ..triton.task import TaskShape, solve
from .formats import READERS
from .plan import divide, launcher
from .shapes import Variant

FORMAT = "fp8"  # which of the task's caches to read: "bf16", "fp8" or "mxfp4"


@cache
def prepare(task: TaskShape) -> Launch:
    (arch, sms), release = describe(task.device), triton.__version__
    if arch != "gfx950" or not release.startswith("3.6.") or task.format not in READERS:
        raise ValueError(
            f"This file needs gfx950, Triton 3.6 and one of {', '.join(READERS)}, and has {arch}, "
            f"{release} and {task.format}. `mixed-mla export` with no --backend writes one that serves them."
        )
    shape = Variant(READERS[task.format])
    division = divide(shape, task.batch, task.queries, task.heads, sms)
    return launcher(shape, task.sizes(division), task.device)


def custom_kernel(data: tuple[Any, ...]) -> torch.Tensor:
    return solve(data, FORMAT, prepare)
