"""How the workers that share a request combine their results: each writes a partial, and `combine` follows.

A program writes two at most: one for a request that it continues, one for a request that it starts.
"""

import triton
import triton.language as tl

from .arguments import Options, Sizes, Tensors, pointer
from .elements import exponent_of, power_of_two
from .records import read_record, write_record
from .rows import Split, row_offset, store_lse, store_sums
from .scratch import room_of

NO_PEAK = tl.constexpr(-3e38)  # finite, so that a row which sees nothing subtracts no -inf from -inf
COMBINER_ROWS = tl.constexpr(2)  # a program of `attend` has a combiner for every so many


@triton.jit
def partial_of(t: Tensors, program: tl.tensor, starts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tl.static_assert(C.result.bits == 16)
    return room_of(t, program, C) + C.room.parts_at + starts.to(tl.int32) * C.room.partial_bytes


@triton.jit
def finish(
    t: Tensors, s: Sizes, split: Split, crew: tl.tensor,
    sums: tl.tuple, factor: tl.tensor, lse: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Stores `sums * factor`: as the result if the request is this worker's alone, as a partial if not."""
    row = tl.arange(0, C.rows)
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
            tl.store(pointer(partial + C.room.units_at, tl.float32) + row, power_of_two(exponent))
            factor *= power_of_two(-exponent)
        tl.store(pointer(partial + C.room.lses_at, tl.float32) + row, lse)
        if split.rank > 0:
            write_record(t, split, crew, 0, C)

    addresses = tl.where(alone, t.out + row_offset(s, s.out, split, row), partial + row * (C.latent * 2))
    store_sums(addresses, sums, factor, real, C)


@triton.jit
def blend(t: Tensors, s: Sizes, split: Split, crew: tl.tensor, DEPTH: tl.constexpr, C: tl.constexpr) -> None:
    """The combiners of all workers but the first take slices of rows in turn, DEPTH partials at a time."""
    COLUMNS: tl.constexpr = 4 * C.latent // DEPTH  # so that a combiner seldom has a second slice
    SLICES: tl.constexpr = C.latent // COLUMNS
    first_program, others = tl.program_id(0) - split.rank * crew, split.workers - 1
    combiner, combiners = split.rank - 1 + tl.program_id(1) * others, others * (C.rows // COMBINER_ROWS)
    for part in range(combiner, split.rows * SLICES, combiners):
        row, columns = part // SLICES, part % SLICES * COLUMNS + tl.arange(0, COLUMNS)
        peak, total, sums = tl.full([], NO_PEAK, tl.float32), 0.0, tl.zeros([COLUMNS], tl.float32)
        for base in range(0, split.workers, DEPTH):
            ranks = base + tl.arange(0, DEPTH)
            partials = partial_of(t, first_program + ranks * crew, ranks == 0, C)
            real = ranks[:, None] < split.workers
            cells = pointer(partials + C.room.lses_at, tl.float32)[:, None] + row
            lses = tl.load(cells, real, float("-inf"))
            cells = pointer(partials, C.result.cell, True)[:, None] + row * C.latent + columns[None, :]
            values = tl.load(cells, real, 0.0).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(lses))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(lses - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights)
            if not C.result.full_range:
                cells = pointer(partials + C.room.units_at, tl.float32)[:, None] + row
                weights *= tl.load(cells, real, 0.0)
            sums = sums * decay + tl.sum(values * weights, 0)
        result = sums * tl.where(total == 0, 0.0, 1 / total)
        out = pointer(t.out + row_offset(s, s.out, split, row), C.result.cell, C.aligned)
        tl.store(out + columns, result.to(C.result.cell))
        store_lse(t, s, split, row, peak + tl.log2(total), part % SLICES == 0)


@triton.jit
def combine(t: Tensors, s: Sizes, o: Options, C: tl.constexpr) -> None:
    """One warp to a program, so that no sum crosses warps."""
    split, crew, _ = read_record(t, C)
    if split.workers > 32:
        blend(t, s, split, crew, 64, C)
    for step in tl.static_range(4):
        if (split.workers > (2 << step if step else 0)) & (split.workers <= 4 << step):
            blend(t, s, split, crew, 4 << step, C)
