"""How the workers that share a request combine their results: each writes a partial, and `combine` follows.

A program writes two at most: one for a request that it continues, one for a request that it starts.
"""

import triton
import triton.language as tl

from .arguments import Sizes, Tensors, pointer
from .planes import exponent_of, power_of_two
from .rows import Split, row_offset, store_lse
from .shapes import LATENT, ROWS

# A partial: fp16 values, then a base-2 LSE and the values' unit for each row, then its Split.
WEIGHTS_AT = tl.constexpr(ROWS * LATENT * 2)
SPLIT_AT = tl.constexpr(WEIGHTS_AT + ROWS * 8)
PARTIAL_BYTES = tl.constexpr(SPLIT_AT + 128)
COMBINERS = tl.constexpr(8)  # for each program of `attend`
NO_PEAK = tl.constexpr(-3e38)  # finite, so that a row which sees nothing subtracts no -inf from -inf


@triton.jit
def partial_of(t: Tensors, program: tl.tensor, starts: tl.tensor) -> tl.tensor:
    return t.scratch + (2 * program + starts).to(tl.int64) * PARTIAL_BYTES


@triton.jit
def clear_partials(t: Tensors) -> None:
    for starts in tl.static_range(2):
        tl.store(pointer(partial_of(t, tl.program_id(0), starts) + SPLIT_AT, tl.int32), 0)


@triton.jit
def finish(t: Tensors, s: Sizes, split: Split, groups: tl.tuple, lse: tl.tensor, C: tl.constexpr) -> None:
    """Stores the result if the request is this worker's alone, and a partial if not."""
    row = tl.arange(0, ROWS)
    alone, real = split.workers == 1, row < split.rows
    partial = partial_of(t, tl.program_id(0), split.rank == 0)
    exponent = tl.zeros([ROWS], tl.int32)
    if alone:
        store_lse(t, s, split, row, lse, real)
    else:
        top = tl.zeros([ROWS], tl.float32)
        for group in tl.static_range(C.groups):
            top = tl.maximum(top, tl.max(tl.abs(groups[group]), 1))
        exponent = tl.maximum(exponent_of(top) - 14, -126)
        tl.store(pointer(partial + WEIGHTS_AT, tl.float32) + 2 * row, lse)
        tl.store(pointer(partial + WEIGHTS_AT, tl.float32) + 2 * row + 1, power_of_two(exponent))
        for field in tl.static_range(len(split)):
            tl.store(pointer(partial + SPLIT_AT, tl.int32) + field, split[field])

    addresses = tl.where(alone, t.out + row_offset(s, s.out, split, row), partial + row * (LATENT * 2))
    COLUMNS: tl.constexpr = LATENT // C.groups
    for group in tl.static_range(C.groups):
        scaled = (groups[group] * power_of_two(-exponent)[:, None]).to(tl.float16).to(tl.int16, bitcast=True)
        bits = tl.where(alone, groups[group].to(C.result).to(tl.int16, bitcast=True), scaled)
        columns = group * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(pointer(addresses, tl.int16, C.aligned)[:, None] + columns, bits, real[:, None])


@triton.jit
def blend(
    t: Tensors, s: Sizes, split: Split, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, C: tl.constexpr
) -> None:
    """The combiners of all the workers take pieces of rows in turn, reading DEPTH partials at a time."""
    PIECES: tl.constexpr = LATENT // COLUMNS
    first_program = tl.program_id(0) - split.rank * s.crew
    for piece in range(
        split.rank + tl.program_id(1) * split.workers, split.rows * PIECES, split.workers * COMBINERS
    ):
        row, columns = piece // PIECES, piece % PIECES * COLUMNS + tl.arange(0, COLUMNS)
        peak, total, sums = tl.full([], NO_PEAK, tl.float32), 0.0, tl.zeros([COLUMNS], tl.float32)
        for base in range(0, split.workers, DEPTH):
            ranks = base + tl.arange(0, DEPTH)
            partials, real = partial_of(t, first_program + ranks * s.crew, ranks == 0), ranks < split.workers
            weighing = pointer(partials + WEIGHTS_AT, tl.float32)[:, None] + 2 * row
            lses, units = (
                tl.load(weighing, real[:, None], float("-inf")),
                tl.load(weighing + 1, real[:, None], 0.0),
            )
            cells = pointer(partials, tl.float16, True)[:, None] + row * LATENT + columns[None, :]
            values = tl.load(cells, real[:, None], 0.0).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(lses))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(lses - new_peak)
            sums = sums * decay + tl.sum(values * (weights * units), 0)
            peak, total = new_peak, total * decay + tl.sum(weights)
        result = sums * tl.where(total == 0, 0.0, 1 / total)
        out = pointer(t.out + row_offset(s, s.out, split, row), C.result, C.aligned)
        tl.store(out + columns, result.to(C.result))
        store_lse(t, s, split, row, peak + tl.log2(total), piece % PIECES == 0)


@triton.jit
def combine(t: Tensors, s: Sizes, C: tl.constexpr) -> None:
    """One warp to a program, so that no sum crosses warps."""
    if C.overlaps:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    fields = pointer(partial_of(t, tl.program_id(0), tl.program_id(2)) + SPLIT_AT, tl.int32)
    split = Split(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2),
        tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5),
    )  # fmt: skip
    if split.workers > 8:
        blend(t, s, split, 64, 64, C)
    elif split.workers > 0:
        blend(t, s, split, 8, 256, C)
