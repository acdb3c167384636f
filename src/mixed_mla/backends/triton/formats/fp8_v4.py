"""fp8 codes, then bf16 values that are latent too. The codes' E8M0 scales lie apart, at any address."""

import triton
import triton.language as tl

from ..arguments import Sizes, Tensors
from ..elements import BF16, E4M3, E8M0, FP16
from ..planes import interleave
from ..traits import Decoder, Traits, is_amd
from ..words import Place, load_words
from .fp8 import e4m3_by_bits, e4m3_decoder


@triton.jit
def load_scales_apart(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    return (load_words(t.scales, s.scales, place, C.groups, tl.uint8, C, False),)


@triton.jit
def e4m3_in_order(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return interleave((e4m3_by_bits(words, factors, 0), e4m3_by_bits(words, factors, 1)))


def narrow_e4m3_decoder(arch: str) -> Decoder:
    """AMD's four warps take 16 columns each, so they cannot share out half a block: its planes are joined."""
    usual = e4m3_decoder(arch)
    return Decoder(tl.int16, e4m3_in_order, unit=usual.unit) if is_amd(arch) and usual.planes > 1 else usual


FP8_V4 = Traits(
    "fp8_v4",
    element=E4M3,
    operand=FP16,
    decoder_on=narrow_e4m3_decoder,
    block=64,
    scaled_products=True,
    scale=E8M0,
    load_scales=load_scales_apart,
    rotary=BF16,
    tail=64,
)
