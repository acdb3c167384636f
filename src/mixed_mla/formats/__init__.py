"""How a token is encoded: the table of formats."""

import torch

from ..data.facts import either
from .description import LATENT as LATENT
from .description import ROTARY as ROTARY
from .description import WIDTH as WIDTH
from .description import Format as Format
from .description import Widths as Widths
from .fp8 import FP8, FP8_FNUZ
from .fp8_block import FP8_BLOCK
from .mxfp4 import MXFP4
from .plain import BF16, FP16

FORMATS = {format.name: format for format in (BF16, FP16, FP8, FP8_FNUZ, FP8_BLOCK, MXFP4)}
_NAMED_BY_DTYPE = {format.element.dtype: format.name for format in (BF16, FP16, FP8, FP8_FNUZ, MXFP4)}
# A transformers cache that the first release pickled holds a format of one of these classes, for its name.
Fp8 = Fp8Block = Mxfp4 = Format


def find(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected {either(FORMATS)}.")
    return FORMATS[name]


def resolve(name: str | None, dtype: torch.dtype) -> str:
    """The format of data of this dtype. "fp8" stands for whichever flavour the dtype says."""
    if name is None:
        if dtype not in _NAMED_BY_DTYPE:
            raise TypeError(
                f"data has dtype {dtype}, which implies no format. Pass format: {either(FORMATS)}."
            )
        return _NAMED_BY_DTYPE[dtype]
    return FP8_FNUZ.name if name == FP8.name and dtype == FP8_FNUZ.element.dtype else find(name).name
