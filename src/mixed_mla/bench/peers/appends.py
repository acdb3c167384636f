"""How each peer writes a step's new tokens to its pages. Slots are worked out beforehand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...formats import LATENT, ROTARY, WIDTH
from ..step import Step
from .installed import find, imported
from .pages import PAGE, Pages

Append = Callable[[Tensor], object]  # to `Pages.data`, or a copy of it
Planner = Callable[[Step, Pages], Append]

VLLM_KERNELS, VLLM_NAMESPACE = "vllm._C_stable_libtorch", "_C_cache_ops"


def _encoded(step: Step, values: Tensor) -> Tensor:
    """For an append that only copies. In fp8 this is two kernels more."""
    cache = step.problem.cache
    return values if cache.scales is None else (values / cache.scales).to(cache.data.dtype)


def _flashinfer(module: Any, step: Step, pages: Pages) -> Append:
    steps = partial(torch.arange, dtype=torch.int32, device=pages.data.device)
    requests, positions, in_order = steps(len(pages.lengths)), pages.lengths - 1, steps(len(pages.data))
    last_page_lengths = positions % PAGE + 1
    return lambda data: module.page.append_paged_mla_kv_cache(
        *_encoded(step, step.kv).split([LATENT, ROTARY], -1),
        requests,
        positions,
        *data.split([LATENT, ROTARY], -1),
        in_order,
        pages.indptr,
        last_page_lengths,
    )


def _vllm(step: Step, pages: Pages) -> Append:
    write, slots = getattr(torch.ops, VLLM_NAMESPACE).concat_and_cache_mla, pages.newest
    (latent, rotary), scale = step.kv.split([LATENT, ROTARY], -1), step.problem.cache.scales
    if scale is not None:
        return lambda data: write(latent, rotary, data.view(torch.uint8), slots, "fp8", scale)
    one = torch.ones(1, device=slots.device)
    return lambda data: write(latent, rotary, data, slots, "auto", one)


def _pytorch(step: Step, pages: Pages) -> Append:
    slots = pages.newest
    return lambda data: (
        data.view(-1, WIDTH)
        .view(torch.uint8)
        .index_copy_(0, slots, _encoded(step, step.kv).view(torch.uint8))
    )


def of(peer: str) -> tuple[str, Planner]:
    """The name of its append, and the planner. The kernels that have none get the one of their engine."""
    if peer == "FlashInfer":
        return "append_paged_mla_kv_cache", partial(_flashinfer, find(peer))
    if peer != "PyTorch" and imported(VLLM_KERNELS):
        return "vLLM's concat_and_cache_mla", _vllm
    return "torch's index_copy_", _pytorch
