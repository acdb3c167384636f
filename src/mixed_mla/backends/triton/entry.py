"""The leaderboard's entry point, as `mixed-mla export` writes it."""

from functools import cache
from typing import Any

import torch

from .division import average_rows
from .elements import BF16
from .formats import TRAITS
from .jit import Launch, describe
from .plan import divide, fitted, launcher
from .shapes import Shape
from .task import TASK_LATENT, TASK_ROTARY, TaskShape, solve

FORMAT = "fp8"  # which of the task's caches to read: "bf16", "fp8" or "mxfp4"


@cache
def prepare(task: TaskShape) -> Launch:
    arch, sms = describe(task.device)
    shape = Shape(arch, TRAITS[task.format], TASK_LATENT, TASK_ROTARY, query=BF16, result=BF16)
    shape = fitted(shape, average_rows(task.batch, task.queries, task.heads))
    division = divide(shape, task.batch, task.queries, task.heads, sms)
    return launcher(shape, task.sizes(division), task.device)


def custom_kernel(data: tuple[Any, ...]) -> torch.Tensor:
    return solve(data, FORMAT, prepare)
