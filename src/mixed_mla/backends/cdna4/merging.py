"""How the workers that share a request combine their results, in the same launch.

They form a tree. Each member of a group writes a partial, and the last to arrive merges them, always in the
same order, and goes on to the next level. Nobody waits, so no program has to be resident with another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.arguments import Sizes, Tensors, pointer, uniform
from ..triton.rows import Split, row_offset, store_lse
from ..triton.shapes import ROWS
from .operands import column_numbers, row_numbers, sums_layout
from .shapes import LATENT
from .softmax import LOWEST

FAN = gl.constexpr(4)  # members of a group: as many partials as the registers hold at once
PARTIAL_BYTES = gl.constexpr(4 * ROWS * LATENT + 128)  # float32 results, then each row's LSE
COUNTER_BYTES = gl.constexpr(128)  # a cache line for each program


@gluon.jit
def _cells(t: Tensors, s: Sizes, first_program: gl.tensor, rank: gl.tensor) -> gl.tuple:
    """A program has two partials: of a request that it continues, and of one that it starts."""
    start = pointer(
        t.scratch + (2 * (first_program + rank * s.planned.size.value) + (rank == 0)) * PARTIAL_BYTES,
        gl.float32,
        True,
    )
    row, column = row_numbers(ROWS, sums_layout()), column_numbers(LATENT, sums_layout())
    offsets = row[:, None] * 4 + (column // 4 * (4 * ROWS) + column % 4)[None, :]  # a wave's lanes in order
    return start, gl.max_contiguous(gl.multiple_of(offsets, [4, 4]), [1, 4]), ROWS * LATENT + row


@gluon.jit
def _merge(
    t: Tensors, s: Sizes, first_program: gl.tensor, leader: gl.tensor, step: gl.tensor, members: gl.tensor
) -> gl.tuple:
    results: gl.tuple = ()
    lses: gl.tuple = ()
    peak = LOWEST
    for i in gl.static_range(FAN):
        start, cells, lse_cells = _cells(t, s, first_program, leader + gl.minimum(i, members - 1) * step)
        results += (gl.amd.cdna4.buffer_load(start, cells),)
        lses += (gl.where(i < members, gl.amd.cdna4.buffer_load(start, lse_cells), float("-inf")),)
        peak = gl.maximum(peak, lses[i])
    total = 0.0
    for i in gl.static_range(FAN):
        total += gl.exp2(lses[i] - peak)
    factor, result = gl.where(total == 0, 0.0, 1 / total), gl.zeros_like(results[0])
    for i in gl.static_range(FAN):
        result = gl.fma(results[i], (gl.exp2(lses[i] - peak) * factor)[:, None], result)
    return result, peak + gl.log2(total)


@gluon.jit
def deliver(
    t: Tensors,
    s: Sizes,
    split: Split,
    first_program: gl.tensor,
    counters: gl.tensor,
    result: gl.tensor,
    lse: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Counters are 0 before a launch and after it. A group has that of its second member."""
    rank, step, last = split.rank, split.rank * 0 + 1, split.rank >= 0
    while last & (step < split.workers):
        leader = rank & -(step * FAN)
        members = gl.minimum(uniform(gl.cdiv(split.workers - leader, step), C), FAN)
        if members > 1:
            start, cells, lse_cells = _cells(t, s, first_program, rank)
            gl.thread_barrier()  # another wave may still be reading this partial's LSE, of the level below
            gl.amd.cdna4.buffer_store(result, start, cells)
            gl.amd.cdna4.buffer_store(lse, start, lse_cells)
            gl.amd.cdna4.async_copy.wait_group(0)  # a barrier that also waits for every wave's stores
            counter = pointer(
                counters + (first_program + (leader + step) * s.planned.size.value) * COUNTER_BYTES, gl.int32
            )
            last = uniform(gl.atomic_add(counter, 1, sem="acq_rel", scope="gpu"), C) == members - 1
            if last:
                gl.store(counter, 0)
                result, lse = _merge(t, s, first_program, leader, step, members)
        rank, step = leader, step * FAN
    if last:
        row, column = row_numbers(ROWS, sums_layout()), column_numbers(LATENT, sums_layout())
        rows = pointer(t.out + row_offset(s, s.out, split, row), gl.bfloat16, True)
        gl.store(rows[:, None] + column[None, :], result.to(gl.bfloat16), (row < split.rows)[:, None])
        store_lse(t, s, split, row, lse, row < split.rows)
