"""A split's rows of the query and of the result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import RowStrides, Sizes, Tensors, pointer, quotient
from .elements import exponent_of, fp8_by_bits, power_of_two
from .planes import deinterleave
from .shapes import LATENT, ROTARY, ROWS

LN_2 = tl.constexpr(0.6931471805599453)


class Split(NamedTuple):
    """A program's share of one pass over a request."""

    workers: Any  # all who have a share
    rank: Any  # this worker's place among them
    entry: Any
    first_query: Any
    first_row: Any
    rows: Any


@triton.jit
def row_offset(s: Sizes, strides: RowStrides, split: Split, row: tl.tensor) -> tl.tensor:
    query = quotient(split.first_row + row, s.heads)
    head = split.first_row + row - query * s.heads.value
    return (
        split.entry.to(tl.int64) * strides.entry
        + (split.first_query + query).to(tl.int64) * strides.query
        + head.to(tl.int64) * strides.head
    )


@triton.jit
def store_lse(
    t: Tensors, s: Sizes, split: Split, row: tl.tensor, base_2: tl.tensor, wanted: tl.tensor
) -> None:
    index = (split.entry * s.q_len + split.first_query) * s.heads.value + split.first_row + row
    tl.store(pointer(t.lse, tl.float32) + index, base_2 * LN_2, wanted & (t.lse != 0))


@triton.jit
def cells_of(rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """`[ROWS, COLUMNS / 64, 64]`. Triton then gives a thread one row, and so one address to work out."""
    columns = 64 * tl.arange(0, COLUMNS // 64)[None, :, None] + tl.arange(0, 64)[None, None, :]
    return rows[:, None, None] + columns


@triton.jit
def flat(cells: tl.tensor) -> tl.tensor:
    return cells.reshape(ROWS, cells.shape[1] * 64)


@triton.jit
def store_rows(
    addresses: tl.tensor, first: tl.constexpr, values: tl.tensor, real: tl.tensor, C: tl.constexpr
) -> None:
    cells = cells_of(pointer(addresses, C.result, C.aligned) + first, values.shape[1])
    tl.store(cells, values.reshape(ROWS, values.shape[1] // 64, 64), real[:, None, None])


@triton.jit
def load_rows(addresses: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of the query, as float32."""
    if C.query == "bf16" or C.query == "fp16":
        values = tl.load(cells_of(pointer(addresses, C.result, C.aligned), COLUMNS)).to(tl.float32)
    else:
        codes = tl.load(cells_of(pointer(addresses, tl.int8, C.aligned), COLUMNS)).to(tl.int16)
        values = fp8_by_bits(codes << 8, C.query == "fp8_fnuz").to(tl.float32)
        values *= 128 if C.query == "fp8_fnuz" else 256
    return values


@triton.jit
def as_operands(x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The planes of x. An fp16 does not fit one bf16, so the planes of what is left over follow."""
    high = x.to(C.operand)
    planes = deinterleave(flat(high), C.planes)
    if C.query == "fp16" and C.format == "mxfp4":
        planes += deinterleave(flat((x - high.to(tl.float32)).to(C.operand)), C.planes)
    return planes


@triton.jit
def load_query(t: Tensors, s: Sizes, split: Split, C: tl.constexpr) -> tl.tuple:
    """The operands of each latent group, those of the rotary part, and each row's true value over those."""
    row = tl.minimum(tl.arange(0, ROWS), split.rows - 1)
    latent = t.q + row_offset(s, s.q, split, row)
    rotary = load_rows(t.q_rope + row_offset(s, s.q_rope, split, row), ROTARY, C)
    COLUMNS: tl.constexpr = LATENT // C.groups
    SIZE: tl.constexpr = 2 if C.query == "bf16" or C.query == "fp16" else 1
    groups = [load_rows(latent + group * COLUMNS * SIZE, COLUMNS, C) for group in C.group_numbers]
    exponent = tl.zeros([ROWS, 1, 1], tl.int32)
    if C.bits == 8 and C.query == "bf16":  # it fits fp16 once the row's largest value is brought to 2^14
        top = tl.abs(rotary)
        for group in tl.static_range(C.groups):
            top = tl.maximum(top, tl.max(tl.abs(groups[group]), 1, keep_dims=True))
        exponent = tl.maximum(exponent_of(tl.max(top, 2, keep_dims=True)) - 14, -100)
    factor = power_of_two(-exponent)
    groups = [as_operands(values * factor, C) for values in groups]
    rotary *= factor
    planes = (flat(rotary.to(tl.bfloat16)),) if C.format == "fp8_block" else as_operands(rotary, C)
    return groups, planes, power_of_two(exponent).reshape(ROWS)
