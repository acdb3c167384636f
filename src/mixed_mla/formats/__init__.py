"""How a token is encoded: the table of formats."""

from dataclasses import replace

import torch

from ..data.facts import either
from .description import ALL_WIDTHS as ALL_WIDTHS
from .description import LATENT as LATENT
from .description import ROTARY as ROTARY
from .description import WIDTH as WIDTH
from .description import Format as Format
from .description import Widths as Widths
from .fp8 import FP8, FP8_FNUZ
from .fp8_block import FP8_BLOCK, FP8_BLOCK_FNUZ
from .fp8_v4 import FP8_V4
from .int6 import INT6
from .mxfp4 import MXFP4, MXFP4_16
from .plain import BF16, FP16

# Each at its usual widths, and then at all that it holds.
FORMATS = {
    x.name: x for x in (BF16, FP16, FP8, FP8_FNUZ, FP8_BLOCK, FP8_BLOCK_FNUZ, FP8_V4, INT6, MXFP4, MXFP4_16)
}
SIZED = {
    (name, *widths): format if widths == format.widths else replace(format, widths=widths)
    for name, format in FORMATS.items()
    for widths in format.holds
}
USUAL = tuple(name for name, format in FORMATS.items() if format.widths == Widths())  # those of 512 + 64
PLANAR = frozenset(name for name, format in FORMATS.items() if format.planar_bytes)
_FNUZ = {FP8.name: FP8_FNUZ.name, FP8_BLOCK.name: FP8_BLOCK_FNUZ.name}
_NAMED_BY_DTYPE = {format.element.dtype: format.name for format in (BF16, FP16, FP8, FP8_FNUZ, MXFP4)}
# A transformers cache that the first release pickled holds a format of one of these classes, for its name.
Fp8 = Fp8Block = Mxfp4 = Format


def find(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected {either(FORMATS)}.")
    return FORMATS[name]


def check_latent(name: str, latent: int) -> None:
    if type(latent) is not int:
        raise TypeError(f"latent is a {type(latent).__name__}; expected an int.")
    if not any(widths.latent == latent for widths in find(name).holds):
        latents = sorted({widths.latent for widths in FORMATS[name].holds})
        raise ValueError(f"latent is {latent}; expected {either(latents)} for format {name!r}.")


def sized(name: str, latent: int, rotary: int) -> Format:
    check_latent(name, latent)
    if type(rotary) is not int:
        raise TypeError(f"rotary is a {type(rotary).__name__}; expected an int.")
    if (name, latent, rotary) not in SIZED:
        rotaries = [format.widths.rotary for format in with_latent(name, latent)]
        raise ValueError(f"rotary is {rotary}; expected {either(rotaries)} for format {name!r}.")
    return SIZED[name, latent, rotary]


def with_latent(name: str, latent: int) -> list[Format]:
    """The format at each rotary width that it holds beside that latent one."""
    return [SIZED[name, latent, widths.rotary] for widths in FORMATS[name].holds if widths.latent == latent]


def resolve(name: str | None, dtype: torch.dtype) -> str:
    """The format of data of this dtype. "fp8" and "fp8_block" stand for whichever flavour the dtype says."""
    if name is None:
        if dtype not in _NAMED_BY_DTYPE:
            raise TypeError(
                f"data has dtype {dtype}, which implies no format. Pass format: {either(FORMATS)}."
            )
        return _NAMED_BY_DTYPE[dtype]
    name = find(name).name
    return _FNUZ.get(name, name) if dtype == FP8_FNUZ.element.dtype else name
