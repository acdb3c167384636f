"""The softmax over tokens that have a power of two each, which no operand could hold.

A token's exponent is added to its score, so the peak is that of the weights times the powers, and those fit
an operand. Each term of the mass has its exponent taken out again.
"""

import triton
import triton.language as tl

from .elements import power_of_two
from .partials import NO_PEAK

GREATEST_POWER = tl.constexpr(127)  # an exponent above it stands for NaN
# The mass is kept 2^32 times too large. Exponents of -63 to 127 then put its largest term within 2^±95.
MASS_LIFT = tl.constexpr(32)


@triton.jit
def powers_of(exponents: tl.tensor) -> tl.tensor:
    return tl.where(exponents > GREATEST_POWER, float("nan"), power_of_two(exponents))


@triton.jit
def update_lifted_softmax(
    peak: tl.tensor, mass: tl.tensor, scores: tl.tensor, exponents: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """As `update_softmax`. Weights and mass start from one rounded sum, so they agree at any score."""
    lifts = exponents.to(tl.float32)
    lifted = scores + lifts
    new_peak = tl.maximum(peak, tl.max(lifted, 1))
    below = lifted - new_peak[:, None]
    root = tl.exp2(0.5 * (peak - new_peak))  # a mass may outlast a decay that is too small for a float32
    mass = mass * root[:, None] * root[:, None] + tl.exp2(below + (MASS_LIFT - lifts))
    return new_peak, mass, root * root, tl.exp2(below) * C.headroom


@triton.jit
def each_row_times(planes: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [plane * factor[:, None] for plane in planes]


@triton.jit
def settle(sums: tl.tuple, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """An ordinary `(sums, peak, total)`, whose total is the same whatever the exponents were."""
    blind = total == 0
    factor = tl.where(blind, 0.0, 1 / total)
    peak = tl.where(blind, NO_PEAK, peak + tl.log2(total))
    return [each_row_times(planes, factor) for planes in sums], peak, total * factor * 2.0**-MASS_LIFT
