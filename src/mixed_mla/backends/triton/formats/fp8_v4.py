"""fp8 codes, then bf16 values that are latent too. The codes' E8M0 scales lie apart, at any address."""

import triton
import triton.language as tl

from ..arguments import Sizes, Tensors
from ..elements import BF16, E4M3, E8M0, FP16
from ..traits import Traits
from ..words import Place, load_words
from .fp8 import e4m3_decoder


@triton.jit
def load_e8m0_columns(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    """One at a time: their count is no power of two, and a row may end with the last."""
    return [load_words(t.scales + g, s.scales, place, 1, tl.uint8, C, False).T for g in C.group_numbers]


FP8_V4 = Traits(
    "fp8_v4",
    element=E4M3,
    operand=FP16,
    decoder_on=e4m3_decoder,
    block=64,
    scaled_products=True,
    scale=E8M0,
    load_scales=load_e8m0_columns,
    rotary=BF16,
    tail=64,
)
