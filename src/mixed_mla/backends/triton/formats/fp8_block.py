"""fp8 codes, their float32 scales, then bf16 rotary values. An fp16 operand cannot hold a scaled code."""

from dataclasses import replace

import triton
import triton.language as tl

from ..arguments import Sizes, Tensors
from ..elements import BF16, E4M3, E4M3_FNUZ, FP16, FP32
from ..traits import Traits
from ..words import Place, load_words
from .fp8 import e4m3_decoder, fnuz_decoder


@triton.jit
def load_scales_after_codes(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> tl.tuple:
    return (load_words(t.data + C.latent, s.data, place, C.groups, tl.float32, C),)


FP8_BLOCK = Traits(
    "fp8_block",
    element=E4M3,
    operand=FP16,
    decoder_on=e4m3_decoder,
    block=128,
    scaled_products=True,
    scale=FP32,
    load_scales=load_scales_after_codes,
    rotary=BF16,
)
FP8_BLOCK_FNUZ = replace(FP8_BLOCK, name="fp8_block_fnuz", element=E4M3_FNUZ, decoder_on=fnuz_decoder)
