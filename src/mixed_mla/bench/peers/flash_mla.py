"""FlashMLA, as DeepSeek or SGLang builds it. Only SGLang's has a dense kernel for fp8."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ...formats import LATENT
from ...layouts import Sparse
from ...testing import Problem
from ..cases import in_fp8
from .pages import Attend, Pages, four_axes


def dense(module: Any, problem: Problem, pages: Pages) -> Attend:
    q, plan = four_axes(problem.q), module.get_mla_metadata()
    options: dict[str, Any] = {"softmax_scale": problem.softmax_scale, "causal": True}
    if problem.cache.format == "fp8":
        plan = module.get_mla_metadata(pages.lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True)
        q, scale = in_fp8(q) if problem.q_scale is None else (q, problem.q_scale)
        options |= {"descale_q": scale, "descale_k": problem.cache.scales}
    arguments = pages.table, pages.lengths, LATENT, *plan
    return lambda data: module.flash_mla_with_kvcache(q, data[:, :, None], *arguments, **options)[0]


def _picked(problem: Problem) -> tuple[Tensor, Tensor]:
    """A copy of the pages, at their own stride, and the indices."""
    data = problem.cache.data
    pages = data.new_empty_strided(data.shape, data.stride()).copy_(data)
    pages[0] = 0  # FlashMLA reads slot 0 in place of a hole
    return pages.view(torch.float8_e4m3fn)[:, :, None], cast(Sparse, problem.layout).indices


def sparse(module: Any, problem: Problem) -> Callable[[], Tensor]:
    pages, indices = _picked(problem)
    options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": problem.sinks}
    if problem.extra:
        options["extra_k_cache"], options["extra_indices_in_kvcache"] = _picked(problem.extra)
    arguments = four_axes(problem.q), pages, None, None, LATENT, *module.get_mla_metadata()
    return lambda: module.flash_mla_with_kvcache(*arguments, problem.softmax_scale, **options)[0]
