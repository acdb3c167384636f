"""How the workers that share a request combine their results: each writes a partial, and `combine` follows.

A program writes two at most: one for a request that it continues, one for a request that it starts.
"""

import triton
import triton.language as tl

from .arguments import Sizes, Tensors, pointer
from .elements import exponent_of, power_of_two
from .planes import interleave
from .rows import Split, row_offset, store_lse, store_rows
from .shapes import ROWS

COMBINERS = tl.constexpr(8)  # for each program of `attend`
NO_PEAK = tl.constexpr(-3e38)  # finite, so that a row which sees nothing subtracts no -inf from -inf


# A partial: the values in the result's 16 bits, each row's base-2 LSE, each row's unit if the result's range
# is short, and its Split.
@triton.constexpr_function
def lses_at(latent: int) -> int:
    return ROWS.value * latent * 2


@triton.constexpr_function
def units_at(latent: int) -> int:
    return lses_at(latent) + ROWS.value * 4


@triton.constexpr_function
def split_at(latent: int) -> int:
    return units_at(latent) + ROWS.value * 4


@triton.constexpr_function
def partial_bytes(latent: int) -> int:
    return split_at(latent) + 128


@triton.jit
def partial_of(t: Tensors, program: tl.tensor, starts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tl.static_assert(C.result.bits == 16)
    return t.scratch + (2 * program + starts) * partial_bytes(C.latent)


@triton.jit
def clear_partial(t: Tensors, C: tl.constexpr) -> None:
    """Says that this program continues no request."""
    tl.store(pointer(partial_of(t, tl.program_id(0), 0, C) + split_at(C.latent), tl.int32), 0)


@triton.jit
def finish(
    t: Tensors, s: Sizes, split: Split, sums: tl.tuple, factor: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    """Stores `sums * factor`: as the result if the request is this worker's alone, as a partial if not."""
    row = tl.arange(0, ROWS)
    alone, real = split.workers == 1, row < split.rows
    partial = partial_of(t, tl.program_id(0), split.rank == 0, C)
    if alone:
        store_lse(t, s, split, row, lse, real)
    else:
        if not C.result.full_range:  # a part of the tokens may overflow it where the whole does not
            tl.static_assert(not C.format.tail)
            top = tl.zeros_like(sums[0][0])
            for i in tl.static_range(C.groups * C.decoder.planes):
                top = tl.maximum(top, tl.abs(sums[i // C.decoder.planes][i % C.decoder.planes]))
            exponent = tl.maximum(exponent_of(tl.max(top, 1) * tl.abs(factor)) - 14, -126)
            tl.store(pointer(partial + units_at(C.latent), tl.float32) + row, power_of_two(exponent))
            factor *= power_of_two(-exponent)
        tl.store(pointer(partial + lses_at(C.latent), tl.float32) + row, lse)
        for field in tl.static_range(len(split)):
            tl.store(pointer(partial + split_at(C.latent), tl.int32) + field, split[field])

    addresses = tl.where(alone, t.out + row_offset(s, s.out, split, row), partial + row * (C.latent * 2))
    for group in tl.static_range(len(sums)):
        values = interleave([(plane * factor[:, None]).to(C.result.cell) for plane in sums[group]])
        store_rows(addresses, group * C.group_width, values, real, C)


@triton.jit
def blend(t: Tensors, s: Sizes, split: Split, DEPTH: tl.constexpr, C: tl.constexpr) -> None:
    """The combiners of all workers but the first take pieces of rows in turn, DEPTH partials at a time."""
    COLUMNS: tl.constexpr = 4 * C.latent // DEPTH  # so that a combiner seldom has a second piece
    PIECES: tl.constexpr = C.latent // COLUMNS
    first_program, others = tl.program_id(0) - split.rank * s.crew.value, split.workers - 1
    for piece in range(split.rank - 1 + tl.program_id(1) * others, split.rows * PIECES, others * COMBINERS):
        row, columns = piece // PIECES, piece % PIECES * COLUMNS + tl.arange(0, COLUMNS)
        peak, total, sums = tl.full([], NO_PEAK, tl.float32), 0.0, tl.zeros([COLUMNS], tl.float32)
        for base in range(0, split.workers, DEPTH):
            ranks = base + tl.arange(0, DEPTH)
            partials = partial_of(t, first_program + ranks * s.crew.value, ranks == 0, C)
            real = ranks[:, None] < split.workers
            cells = pointer(partials + lses_at(C.latent), tl.float32)[:, None] + row
            lses = tl.load(cells, real, float("-inf"))
            cells = pointer(partials, C.result.cell, True)[:, None] + row * C.latent + columns[None, :]
            values = tl.load(cells, real, 0.0).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(lses))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(lses - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights)
            if not C.result.full_range:
                cells = pointer(partials + units_at(C.latent), tl.float32)[:, None] + row
                weights *= tl.load(cells, real, 0.0)
            sums = sums * decay + tl.sum(values * weights, 0)
        result = sums * tl.where(total == 0, 0.0, 1 / total)
        out = pointer(t.out + row_offset(s, s.out, split, row), C.result.cell, C.aligned)
        tl.store(out + columns, result.to(C.result.cell))
        store_lse(t, s, split, row, peak + tl.log2(total), piece % PIECES == 0)


@triton.jit
def combine(t: Tensors, s: Sizes, C: tl.constexpr) -> None:
    """One warp to a program, so that no sum crosses warps."""
    if C.overlaps:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    fields = pointer(partial_of(t, tl.program_id(0), 0, C) + split_at(C.latent), tl.int32)
    split = Split(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2),
        tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5),
    )  # fmt: skip
    if split.workers > 32:
        blend(t, s, split, 64, C)
    for step in tl.static_range(4):
        if (split.workers > (2 << step if step else 0)) & (split.workers <= 4 << step):
            blend(t, s, split, 4 << step, C)
