"""bf16 and fp16: the values are the operands."""

import triton
import triton.language as tl

from ..elements import BF16, FP16
from ..traits import Decoder, Traits


@triton.jit
def as_loaded(words: tl.tensor, factors: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return words


PLAIN_BF16 = Traits("bf16", element=BF16, operand=BF16, decoder_on=lambda _: Decoder(tl.bfloat16, as_loaded))
PLAIN_FP16 = Traits("fp16", element=FP16, operand=FP16, decoder_on=lambda _: Decoder(tl.float16, as_loaded))
