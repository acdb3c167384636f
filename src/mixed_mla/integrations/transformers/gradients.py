"""No gradient passes through the cache. A backward pass that needs one fails, and the forward pass runs."""

from typing import Any

import torch
from torch import Tensor

from ...data import torch_private

REFUSAL = (
    "A gradient was asked for through mixed-mla's cache, which has none. Train with no past_key_values, "
    "or call disable(model)."
)


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise ValueError(REFUSAL)


def barred(result: Tensor, *sources: Tensor | None) -> Tensor:
    """`result`, which was computed from `sources` out of autograd's sight."""
    tracked = [source for source in sources if source is not None and source.requires_grad]
    return _Barrier.apply(result, *tracked) if tracked and torch.is_grad_enabled() else result


def history(*sources: Tensor | None) -> Tensor | None:
    """An empty tensor that has the sources' place in autograd's graph, or None if they have none."""
    if not torch.is_grad_enabled():
        return None
    tracked = [source[..., :0].flatten() for source in sources if source is not None and source.requires_grad]
    return torch.cat([x.to(tracked[0]) for x in tracked]) if tracked else None


def refuse_forward_mode() -> None:
    if torch_private.in_forward_mode():
        raise ValueError(REFUSAL)
