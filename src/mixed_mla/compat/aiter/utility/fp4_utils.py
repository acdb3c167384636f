"""MXFP4 to and from floats."""

from dataclasses import replace

import torch
from torch import Tensor

from ....api import quantize
from ....data.facts import Facts
from ....formats import WIDTH, Widths
from ....formats.description import BYTES
from ....formats.elements import look_up
from ....formats.mxfp4 import BLOCK, MXFP4
from ..._checks import HALVES, refuse
from .. import dtypes

__all__ = ["dynamic_mxfp4_quant", "e8m0_to_f32", "mxfp4_to_f32"]


def dynamic_mxfp4_quant(
    x: Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """`[rows, width]` to codes `[rows, width / 2]` and E8M0 scales `[rows, width / 32]`."""
    refuse(scaling_mode=scaling_mode != "even", shuffle=shuffle)
    facts = Facts.of("x", x)
    facts.expect_dtype((*HALVES, torch.float32))
    if x.ndim != 2 or x.shape[1] % BLOCK:
        raise facts.wrong_shape(f"[rows, a multiple of {BLOCK}]")
    if x.shape[1] == WIDTH:
        codes, scales, _ = quantize(x.contiguous(), "mxfp4").tensors
    else:
        codes, scales = replace(MXFP4, widths=Widths(x.shape[1], 0)).encode(x.float(), None)
    assert scales is not None
    return codes.view(dtypes.fp4x2), scales.view(dtypes.fp8_e8m0)


def _widen(name: str, x: Tensor, encoding: torch.dtype) -> Tensor:
    Facts.of(name, x).expect_dtype((encoding, *BYTES))
    values = look_up(x.view(torch.uint8).reshape(-1, 1), encoding, torch.float32)
    return values.view(*x.shape[:-1], x.shape[-1] * values.shape[1])


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """Two unscaled values for each byte, the low nibble's first."""
    return _widen("x", x, dtypes.fp4x2)


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    return _widen("scale_e8m0_biased", scale_e8m0_biased, dtypes.fp8_e8m0)
