"""A sink is one more token for each head, with a logit of its own and a value of 0."""

import triton
import triton.language as tl

from .arguments import Options, Sizes, pointer, quotient
from .rows import LOG2_E, Split

LARGEST_SINK = tl.constexpr(1e38)  # the contract's, which `mixed-mla export` cannot take along


@triton.jit
def add_sinks(
    o: Options, s: Sizes, split: Split, row: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """The new peak and total, and the decay of the sums. Only a request's first split has the sinks."""
    head = split.first_row + row - quotient(split.first_row + row, s.heads) * s.heads.value
    sinks = tl.load(pointer(o.sinks, tl.float32) + head, split.rank == 0, float("-inf")) * LOG2_E
    # This comes after the product, lest that fuse with the difference below, and a large sink less itself
    # not be 0.
    sinks = tl.where(sinks > LARGEST_SINK * LOG2_E, LARGEST_SINK * LOG2_E, sinks)
    new_peak = tl.maximum(peak, sinks)
    decay = tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.exp2(sinks - new_peak), decay
