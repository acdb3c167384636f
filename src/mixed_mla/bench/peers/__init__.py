"""Other projects' kernels, on the tokens of our problems, each in the arrangement that suits it best.

Copying, planning and quantizing a query all happen before the timing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import Widths
from ...testing import TOLERANCE, Problem
from ..cases import Case
from ..step import Layer, Step
from . import appends, flash_attention, flash_mla, flashinfer, pytorch
from .installed import MODULES, find
from .pages import Pages, Planner

__all__ = ["MODULES", "Setting", "StepSetting", "find", "settings", "step_settings"]

COARSE = 0.1  # the error allowed to a peer over fp8, where they round more than the cache


class Setting(NamedTuple):
    name: str
    prepare: Callable[[Problem], Callable[[], Tensor]]
    tolerance: float = TOLERANCE


class StepSetting(NamedTuple):
    name: str
    prepare: Callable[[Step], list[Layer]]
    tolerance: float
    append: str  # what writes its new tokens


def _dense(case: Case, device: torch.device) -> Iterator[tuple[str, str, Planner]]:
    """Each peer's name, that of a setting, and its planner."""
    options = case.sinks, case.tree, case.extra_length, case.batch_invariant, case.first_q_len, case.empty
    if any(options) or case.layout == "sparse" or case.encoding.widths != Widths():
        return
    plain, fp8, on_gpu = case.format in ("bf16", "fp16"), case.format == "fp8", device.type == "cuda"
    module = find("FlashMLA") if on_gpu else None
    if module and (plain or (fp8 and module.__name__.startswith("sgl_kernel"))):
        yield "FlashMLA" if plain else "FlashMLA a8w8", "dense", partial(flash_mla.dense, module)
    # FlashInfer widens an fp8 query and runs the same kernels, unless there are 8 heads.
    if on_gpu and (plain or fp8) and not case.fp8_query and (module := find("FlashInfer")):
        for backend in "fa3", "fa2":
            yield "FlashInfer", backend, partial(flashinfer.dense, module, backend)
    if on_gpu and plain and (module := find("FlashAttention-3")) and flash_attention.runs_on(device):
        for splits in flash_attention.SPLITS:
            yield "FlashAttention-3", f"num_splits={splits}", partial(flash_attention.dense, module, splits)
    if plain and case.q_len == 1 and case.first_length is None:
        yield "PyTorch", "scaled_dot_product_attention", pytorch.fused
        yield "PyTorch", "bmm and softmax", pytorch.products


def _tolerance(case: Case) -> float:
    return COARSE if case.format == "fp8" else TOLERANCE


def _call(plan: Planner, problem: Problem) -> Callable[[], Tensor]:
    pages = Pages.of(problem)
    return partial(plan(problem, pages), pages.data)


def settings(case: Case, device: torch.device) -> Iterator[tuple[str, Setting]]:
    """Each installed peer's ways to run a case, with the peer's name."""
    for peer, name, plan in _dense(case, device):
        yield peer, Setting(name, partial(_call, plan), _tolerance(case))
    sparse = case.layout == "sparse" and case.format in ("fp8_block", "fp8_v4")
    if sparse and device.type == "cuda" and (module := find("FlashMLA")):
        yield "FlashMLA", Setting("sparse", partial(flash_mla.sparse, module))


def _layers(plan: Planner, plan_append: appends.Planner, step: Step) -> list[Layer]:
    pages = Pages.of(step.problem)
    attend, append = plan(step.problem, pages), plan_append(step, pages)

    def layer(data: Tensor) -> Tensor:
        append(data)
        return attend(data)

    return [partial(layer, pages.data.clone()) for _ in range(step.layers)]


def step_settings(case: Case, device: torch.device) -> Iterator[tuple[str, StepSetting]]:
    """The same for a whole step, whose layers share a plan."""
    for peer, name, plan in _dense(case, device):
        append, plan_append = appends.of(peer)
        yield peer, StepSetting(name, partial(_layers, plan, plan_append), _tolerance(case), append)
