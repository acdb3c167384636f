"""Mixes each run of a token's values by a Hadamard matrix, which spreads outliers before quantizing."""

from functools import cache

import torch
from torch import Tensor

RUN = 64  # values. A rotary part of 32 is a shorter run


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its entries are an eighth in size, which every float holds. So it is orthogonal at 64 alone."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"))
        # Signs from a fixed pattern keep a run of like values from adding up in one place.
        signs = torch.tensor([[1 if pow(i + 1, 33, 67) == 1 else -1] for i in range(size)], device="cpu")
        return (signs * matrix / 8).to(device, dtype)


def turn(values: Tensor, *, is_query: bool = False, back: bool = False) -> Tensor:
    """Tokens are turned, and results turned `back`. A turned query has the same products with them."""
    short = values.shape[-1] % RUN
    whole, matrix = values.shape[-1] - short, _hadamard(RUN, values.dtype, values.device)
    turned = (values[..., :whole].unflatten(-1, (-1, RUN)) @ (matrix.T if back else matrix)).flatten(-2)
    if not short:
        return turned
    matrix = _hadamard(short, values.dtype, values.device)
    rest = values[..., whole:] @ (matrix.T if back else matrix)
    return torch.cat([turned, rest * (RUN // short) if is_query or back else rest], -1)
