"""FlashInfer's paged MLA."""

from functools import partial
from typing import Any

import torch

from ...formats import LATENT, ROTARY
from ...testing import Problem
from .pages import PAGE, Attend, Pages, four_axes


def dense(module: Any, backend: str, problem: Problem, pages: Pages) -> Attend:
    q = four_axes(problem.q)
    (batch, q_len, heads, _), steps = q.shape, partial(torch.arange, dtype=torch.int32, device=q.device)
    scale = None if problem.cache.scales is None else problem.cache.scales.item()
    wrapper = module.mla.BatchMLAPagedAttentionWrapper(
        q.new_empty(256 << 20, dtype=torch.uint8), backend=backend
    )
    wrapper.plan(
        steps(batch + 1) * q_len, pages.indptr, steps(len(pages.data)), pages.lengths, heads, LATENT, ROTARY,
        PAGE, q_len > 1, problem.softmax_scale, q.dtype, pages.data.dtype,
        **({"scale_mode": "kv-per-tensor"} if scale else {}),
    )  # fmt: skip
    parts = q.flatten(0, 1).split([LATENT, ROTARY], -1)
    scales = {"ckv_scale": scale, "kpe_scale": scale} if scale else {}
    return lambda data: wrapper.run(*parts, *data.split([LATENT, ROTARY], -1), **scales)
