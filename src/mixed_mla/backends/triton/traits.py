"""What the decode kernel asks of a format. Each file in formats/ answers for one.

`mixed-mla export` cannot take the package's descriptions along, so a few of their facts stand here again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from .elements import Element
from .words import load_codes


@dataclass(frozen=True, eq=False)
class Decoder:
    """How one architecture makes operands of a format's codes. See planes.py."""

    word: tl.dtype  # what the codes travel as
    plane: Any  # jit: (words, factors, PLANE) to `[tokens, columns / planes]`, in the operands' type
    planes: int = 1
    run: int = 1  # neighbouring columns that stay together in a plane
    unit: float = 1.0  # a cached value over its decoded one, but for scales
    factors: Any = None  # jit, under `scaled_operands`: scales as they are stored to what `plane` takes


@dataclass(frozen=True, eq=False)
class Traits:
    name: str
    element: Element  # of the codes
    operand: Element  # what the matrix units multiply
    decoder_on: Callable[[str], Decoder]  # an architecture
    load_codes: Any = load_codes  # jit: (address, strides, place, COLUMNS, C) to the decoder's words
    one_scale: bool = False  # whether one float32 multiplies every token

    # Where each `block` values share a scale, one of the next two says where that is applied.
    block: int = 0
    # By the decoder. `load_scales` gives a `[tokens, blocks]` for the latent part and one for any rotary
    # part, as they are stored.
    scaled_operands: bool = False
    # To each block's own scores and weights. `load_scales` gives float32 `[tokens, blocks]`, or under
    # `scales_ahead` a `[1, tokens]` for each block, as it is stored.
    scaled_products: bool = False
    scale: Element | None = None
    load_scales: Any = None  # jit: (t, s, place, C)
    largest_scale: int | None = None  # under `scaled_operands`, as stored: one above it gives NaN
    # jit, under `scaled_operands`: (t, s, place, C) to int32 `[tokens, 1]`. Two to that power multiplies the
    # token's operands: see exponents.py.
    load_exponents: Any = None
    rotary: Element | None = None  # under `scaled_products`: a 16-bit type, with no scale
    tail: int = 0  # the last so many latent values are stored as the rotary ones, and there are no others
    rotary_follows: bool = False  # whether the rotary codes follow the latent ones, and do not end the token

    def __post_init__(self) -> None:
        assert self.scaled_operands + self.scaled_products == (self.block > 0) == (self.scale is not None)
        assert self.scaled_operands == (self.largest_scale is not None) + self.has_exponents
        assert self.scaled_products == (self.rotary is not None)
        assert self.scaled_products or not self.tail

    @property
    def has_exponents(self) -> bool:
        return self.load_exponents is not None

    @property
    def scales_ahead(self) -> bool:
        """Whether the scales are loaded a tile early: Triton's pipeline takes no single bytes."""
        return self.scale is not None and self.scale.bits == 8


def is_amd(arch: str) -> bool:
    return arch.startswith("gfx")


def sm_of(arch: str) -> int:
    """90 for "sm_90", and 0 for AMD's."""
    return 0 if is_amd(arch) else int(arch.removeprefix("sm_"))
