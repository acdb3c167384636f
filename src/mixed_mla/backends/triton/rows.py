"""A split's rows of the query and of the result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import RowStrides, Sizes, Tensors, pointer
from .planes import deinterleave, exponent_of, fp8_by_bits, power_of_two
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
    query, head = (split.first_row + row) // s.heads + split.first_query, (split.first_row + row) % s.heads
    return (
        split.entry.to(tl.int64) * strides.entry
        + query.to(tl.int64) * strides.query
        + head.to(tl.int64) * strides.head
    )


@triton.jit
def store_lse(
    t: Tensors, s: Sizes, split: Split, row: tl.tensor, base_2: tl.tensor, wanted: tl.tensor
) -> None:
    index = (split.entry * s.q_len + split.first_query) * s.heads + split.first_row + row
    tl.store(pointer(t.lse, tl.float32) + index, base_2 * LN_2, wanted & (t.lse != 0))


@triton.jit
def load_rows(addresses: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of the query, as float32."""
    columns = tl.arange(0, COLUMNS)[None, :]
    if C.query == "bf16" or C.query == "fp16":
        values = tl.load(pointer(addresses, C.result, C.aligned)[:, None] + columns).to(tl.float32)
    else:
        codes = tl.load(pointer(addresses, tl.int8, C.aligned)[:, None] + columns).to(tl.int16)
        values = fp8_by_bits(codes << 8, C.query == "fp8_fnuz").to(tl.float32)
        values *= 128 if C.query == "fp8_fnuz" else 256
    return values


@triton.jit
def as_operands(x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The planes of x. An fp16 does not fit one bf16, so the planes of what is left over follow."""
    high = x.to(C.operand)
    planes = deinterleave(high, C.planes)
    if C.query == "fp16" and C.format == "mxfp4":
        planes += deinterleave((x - high.to(tl.float32)).to(C.operand), C.planes)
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
    exponent = tl.zeros([ROWS], tl.int32)
    if C.bits == 8 and C.query == "bf16":  # it fits fp16 once the row's largest value is brought to 2^14
        top = tl.max(tl.abs(rotary), 1)
        for group in tl.static_range(C.groups):
            top = tl.maximum(top, tl.max(tl.abs(groups[group]), 1))
        exponent = tl.maximum(exponent_of(top) - 14, -100)
    factor = power_of_two(-exponent)[:, None]
    groups = [as_operands(values * factor, C) for values in groups]
    rotary *= factor
    planes = (rotary.to(tl.bfloat16),) if C.format == "fp8_block" else as_operands(rotary, C)
    return groups, planes, power_of_two(exponent)
