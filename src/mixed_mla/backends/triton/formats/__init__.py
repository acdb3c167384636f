"""The formats that the decode kernel reads. `SERVES` lists their names for those who lack Triton."""

from .fp8 import FP8, FP8_FNUZ
from .fp8_block import FP8_BLOCK, FP8_BLOCK_FNUZ
from .fp8_v4 import FP8_V4
from .int6 import INT6
from .mxfp4 import MXFP4, MXFP4_16
from .plain import PLAIN_BF16, PLAIN_FP16

TRAITS = {
    traits.name: traits
    for traits in (
        *(PLAIN_BF16, PLAIN_FP16, FP8, FP8_FNUZ, FP8_BLOCK, FP8_BLOCK_FNUZ, FP8_V4),
        *(INT6, MXFP4, MXFP4_16),
    )
}
