"""Matrix units cut each sum short instead of rounding it, so a long one drifts toward zero.

A long split is therefore taken in stretches, each with a softmax and sums of its own, and those are joined in
ordinary float32 arithmetic.
"""

import triton
import triton.language as tl

from .arguments import Tensors, pointer
from .partials import NO_PEAK, partial_bytes
from .shapes import ROWS

STRETCH = 1 << 15  # tokens: a sum over so many drifts by 2e-4, and a new one costs under 1% of their time


@triton.constexpr_function
def carry_bytes(latent: int) -> int:
    """What a program keeps of earlier stretches, after all partials: sums, then each row's peak and total."""
    return 4 * ROWS.value * (latent + 2)


@triton.jit
def carry_planes(
    kept: tl.tensor, planes: tl.tuple, old: tl.tensor, new: tl.tensor, resumes: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    COLUMNS: tl.constexpr = planes[0].shape[1]
    cells = kept + tl.arange(0, ROWS)[:, None] * C.latent + tl.arange(0, COLUMNS)[None, :]
    joined: tl.tuple = ()
    for j in tl.static_range(len(planes)):
        joined += (tl.load(cells + j * COLUMNS, resumes, 0.0) * old[:, None] + planes[j] * new[:, None],)
    tl.debug_barrier()  # a cell's reader and its writer may be two threads
    for j in tl.static_range(len(planes)):
        tl.store(cells + j * COLUMNS, joined[j])
    return joined


@triton.jit
def carry_over(
    t: Tensors, sums: tl.tuple, peak: tl.tensor, total: tl.tensor, resumes: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """`(sums, peak, total)` of this stretch and the earlier ones together, which are kept for the next."""
    carries = t.scratch + 2 * tl.num_programs(0) * partial_bytes(C.latent)
    kept = pointer(carries + tl.program_id(0) * carry_bytes(C.latent), tl.float32, True)
    peaks = kept + ROWS * C.latent + tl.arange(0, ROWS)
    old_peak = tl.load(peaks, resumes, NO_PEAK)
    new_peak = tl.maximum(old_peak, peak)
    old, new = tl.exp2(old_peak - new_peak), tl.exp2(peak - new_peak)
    total = tl.load(peaks + ROWS, resumes, 0.0) * old + total * new
    joined: tl.tuple = ()
    for group in tl.static_range(len(sums)):
        joined += (carry_planes(kept + group * C.group_width, sums[group], old, new, resumes, C),)
    tl.debug_barrier()
    tl.store(peaks, new_peak)
    tl.store(peaks + ROWS, total)
    tl.debug_barrier()
    return joined, new_peak, total
