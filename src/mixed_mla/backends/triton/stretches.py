"""Matrix units cut each sum short instead of rounding it, so a long one drifts toward zero.

A long split is therefore taken in stretches, each with a softmax and sums of its own, and those are joined in
ordinary float32 arithmetic.
"""

import triton
import triton.language as tl

from .arguments import Tensors, pointer
from .partials import NO_PEAK
from .scratch import room_of

STRETCH = 1 << 15  # tokens: a sum over so many drifts by 2e-4, and a new one costs under 1% of their time


@triton.jit
def own_carry(t: Tensors, C: tl.constexpr) -> tl.tensor:
    return room_of(t, tl.program_id(0), C) + C.room.carry_at


@triton.jit
def weigh(old_peak: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """The peak of both, and the factors of the earlier sums and of the later ones."""
    new_peak = tl.maximum(old_peak, peak)
    return new_peak, tl.exp2(old_peak - new_peak), tl.exp2(peak - new_peak)


@triton.jit
def weighed_sum(earlier: tl.tensor, old: tl.tensor, later: tl.tensor, new: tl.tensor) -> tl.tensor:
    """It is never -0, so a piece gives the same bits whether or not it was kept as a carry on the way."""
    return earlier * old + later * new + 0.0


@triton.jit
def carry_planes(
    kept: tl.tensor, planes: tl.tuple, old: tl.tensor, new: tl.tensor, resumes: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    COLUMNS: tl.constexpr = planes[0].shape[1]
    cells = kept + tl.arange(0, C.rows)[:, None] * C.latent + tl.arange(0, COLUMNS)[None, :]
    joined: tl.tuple = ()
    for j in tl.static_range(len(planes)):
        earlier = tl.load(cells + j * COLUMNS, resumes, 0.0)
        joined += (weighed_sum(earlier, old[:, None], planes[j], new[:, None]),)
    tl.debug_barrier()  # a cell's reader and its writer may be two threads
    for j in tl.static_range(len(planes)):
        tl.store(cells + j * COLUMNS, joined[j])
    return joined


@triton.jit
def carry_over(
    carry: tl.tensor, sums: tl.tuple, peak: tl.tensor, total: tl.tensor, resumes: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """`(sums, peak, total)` of this stretch and the earlier ones together, which are kept for the next."""
    kept = pointer(carry, tl.float32, True)
    peaks = kept + C.rows * C.latent + tl.arange(0, C.rows)
    new_peak, old, new = weigh(tl.load(peaks, resumes, NO_PEAK), peak)
    total = weighed_sum(tl.load(peaks + C.rows, resumes, 0.0), old, total, new)
    joined: tl.tuple = ()
    for group in tl.static_range(len(sums)):
        joined += (carry_planes(kept + group * C.group_width, sums[group], old, new, resumes, C),)
    tl.debug_barrier()
    tl.store(peaks, new_peak)
    tl.store(peaks + C.rows, total)
    tl.debug_barrier()
    return joined, new_peak, total
