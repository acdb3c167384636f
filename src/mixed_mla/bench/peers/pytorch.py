"""Plain PyTorch, for requests of one length and one query. Heads are the rows of that query."""

from typing import Any

import torch
from torch import Tensor

from ...formats import LATENT, WIDTH
from ...testing import Problem
from .pages import Attend, Pages


def _keys(problem: Problem, data: Tensor) -> Tensor:
    return data.view(len(problem.slots), -1, WIDTH)[:, : len(problem.slots[0])]


def fused(problem: Problem, pages: Pages) -> Attend:
    def attend(data: Tensor) -> Tensor:
        q, keys = problem.q[:, None], _keys(problem, data)[:, None]
        return torch.nn.functional.scaled_dot_product_attention(
            q, keys, keys[..., :LATENT], scale=problem.softmax_scale
        )

    return attend


def products(problem: Problem, pages: Pages) -> Attend:
    q, scale = problem.q, problem.softmax_scale
    wide: dict[str, Any] = {"out_dtype": torch.float32} if q.is_cuda else {}

    def attend(data: Tensor) -> Tensor:
        keys = _keys(problem, data)
        return torch.bmm(q, keys.mT, **wide).mul_(scale).softmax(-1).to(q.dtype) @ keys[..., :LATENT]

    return attend
