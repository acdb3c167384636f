"""Mixes each run of a token's values by a Hadamard matrix, which spreads outliers before quantizing."""

from functools import cache

import torch
from torch import Tensor

RUN = 64  # values. A rotary part of 32 is a shorter run
# The names that we add to an engine's --kv-cache-dtype, and the format of each one's rotated tokens.
ROTATED = {"int6": "int6", "mxfp4_rotated": "mxfp4"}


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its entries are an eighth in size, which every float holds. Its corner serves a shorter run."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < RUN:
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"))
        # Signs from a fixed pattern keep a run of like values from adding up in one place.
        signs = torch.tensor([[1 if pow(i + 1, 33, 67) == 1 else -1] for i in range(RUN)], device="cpu")
        return (signs * matrix / 8).to(device, dtype)


def _turn(values: Tensor, matrix: Tensor, is_query: bool = False, back: bool = False) -> Tensor:
    short = values.shape[-1] % RUN
    whole = values.shape[-1] - short
    turned = (values[..., :whole].unflatten(-1, (-1, RUN)) @ (matrix.T if back else matrix)).flatten(-2)
    if not short:
        return turned
    matrix = matrix[:short, :short]  # not orthogonal: a query, or the way back, makes up for it
    rest = values[..., whole:] @ (matrix.T if back else matrix)
    return torch.cat([turned, rest * (RUN // short) if is_query or back else rest], -1)


def turn(values: Tensor, *, is_query: bool = False, back: bool = False) -> Tensor:
    """Tokens are turned, and results turned `back`. A turned query has the same products with them."""
    return _turn(values, _hadamard(values.dtype, values.device), is_query, back)


def _joined(parts: tuple[Tensor | None, ...]) -> Tensor:
    given = [part for part in parts if part is not None]
    return torch.cat(given, -1) if len(given) > 1 else given[0]


class Rotation:
    """`turn` for an engine. It holds its matrix, which could not be copied to a card during a capture."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.matrix = _hadamard(dtype, device)

    def tokens(self, *parts: Tensor | None) -> Tensor:
        return _turn(_joined(parts), self.matrix)

    def queries(self, *parts: Tensor | None) -> Tensor:
        return _turn(_joined(parts), self.matrix, is_query=True)

    def back(self, values: Tensor) -> Tensor:
        return _turn(values, self.matrix, back=True)
