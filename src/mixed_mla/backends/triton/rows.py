"""A split's rows of the query and of the result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import RowStrides, Sizes, Tensors, pointer, quotient
from .elements import exponent_of, power_of_two
from .planes import column_of, deinterleave, interleave
from .schedule import Request
from .scratch import room_of

LN_2 = tl.constexpr(0.6931471805599453)
LOG2_E = tl.constexpr(1.4426950408889634)
RUN = tl.constexpr(64)  # neighbouring columns that `cells_of` keeps together


class Split(NamedTuple):
    """A program's share of one pass over a request."""

    workers: Any  # all who have a share
    rank: Any  # this worker's place among them
    entry: Any
    first_query: Any
    first_row: Any
    rows: Any


class Query(NamedTuple):
    latent: Any  # the planes of each group of columns
    rotary: Any  # planes: those of the tail, if the format has one


@triton.jit
def split_of(
    request: Request,
    first_row: tl.tensor,
    left: tl.tensor,
    workers: tl.tensor,
    rank: tl.tensor,
    C: tl.constexpr,
) -> Split:
    """`left` counts the request's rows from that one on."""
    zero = first_row * 0
    return Split(
        zero + workers, zero + rank, request.entry, request.first_query, first_row, tl.minimum(left, C.rows)
    )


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
    """`[rows, COLUMNS / RUN, RUN]`. Triton then gives a thread one row, and so one address to work out."""
    STEP: tl.constexpr = min(RUN, COLUMNS)
    columns = STEP * tl.arange(0, COLUMNS // STEP)[None, :, None] + tl.arange(0, STEP)[None, None, :]
    return rows[:, None, None] + columns


@triton.jit
def flat(cells: tl.tensor) -> tl.tensor:
    return cells.reshape(cells.shape[0], cells.shape[1] * cells.shape[2])


@triton.jit
def store_rows(
    addresses: tl.tensor, first: tl.constexpr, values: tl.tensor, real: tl.tensor, C: tl.constexpr
) -> None:
    cells = cells_of(pointer(addresses, C.result.cell, C.aligned) + first, values.shape[1])
    tl.store(cells, values.reshape(C.rows, values.shape[1] // RUN, RUN), real[:, None, None])


@triton.jit
def store_sums(
    addresses: tl.tensor, sums: tl.tuple, factor: tl.tensor, real: tl.tensor, C: tl.constexpr
) -> None:
    for group in tl.static_range(len(sums)):
        values = interleave(
            [(plane * factor[:, None]).to(C.result.cell) for plane in sums[group]], C.decoder.run
        )
        store_rows(addresses, group * C.group_width, values, real, C)


@triton.jit
def load_rows(addresses: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of the query, as float32."""
    return C.query.decode(tl.load(cells_of(pointer(addresses, C.query.cell, C.aligned), COLUMNS)))


@triton.jit
def load_by_planes(addresses: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Its latent part, where planes have runs. If split after the load, they would stay in registers."""
    tl.static_assert(C.groups == 1 and C.query.mantissa_bits <= C.format.operand.mantissa_bits)
    rows = pointer(addresses, C.query.cell, C.aligned)[:, None, None]
    index = tl.arange(0, C.latent // C.decoder.planes)[None, None, :]
    planes: tl.tuple = ()
    for j in tl.static_range(C.decoder.planes):
        planes += (C.query.decode(tl.load(rows + column_of(index, j, C.decoder.planes, C.decoder.run))),)
    return planes


@triton.jit
def as_operands(x: tl.tensor, OPERAND: tl.constexpr, PLANES: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The planes of x. If the query's values do not fit one operand, the planes of what is left follow."""
    high = x.to(OPERAND.cell)
    planes = deinterleave(flat(high), PLANES)
    if C.query.mantissa_bits > OPERAND.mantissa_bits:
        planes += deinterleave(flat((x - high.to(tl.float32)).to(OPERAND.cell)), PLANES)
    return planes


@triton.jit
def largest_of(groups: tl.tuple, rotary: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each row's largest size, `[rows, 1, 1]`."""
    top = tl.abs(rotary)
    if top.shape[2] < RUN:
        top = tl.max(top, 2, keep_dims=True)
    for group in tl.static_range(len(groups)):
        top = tl.maximum(top, tl.max(tl.abs(groups[group]), 1, keep_dims=True))
    return tl.max(top, 2, keep_dims=True)


@triton.jit
def through_memory(address: tl.tensor, planes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Triton lets wgmma read a left operand from shared memory only if it comes straight from a load."""
    COLUMNS: tl.constexpr = planes[0].shape[1]
    offsets = tl.arange(0, C.rows)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = pointer(address, planes[0].dtype, True) + offsets
    for j in tl.static_range(len(planes)):
        tl.store(cells + j * C.rows * COLUMNS, planes[j])
    tl.debug_barrier()
    loaded: tl.tuple = ()
    for j in tl.static_range(len(planes)):
        loaded += (tl.load(cells + j * C.rows * COLUMNS),)
    return loaded


@triton.jit
def as_stored(addresses: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    return (tl.load(pointer(addresses, C.query.cell, C.aligned)[:, None] + tl.arange(0, COLUMNS)[None, :]),)


@triton.jit
def load_query(t: Tensors, s: Sizes, split: Split, C: tl.constexpr) -> tl.tuple:
    """The `Query`, and each row's true value over that."""
    row = tl.minimum(tl.arange(0, C.rows), split.rows - 1)
    latent, rotary = t.q + row_offset(s, s.q, split, row), t.q_rope + row_offset(s, s.q_rope, split, row)
    if C.warpgroups and C.query_as_stored:
        query = Query((as_stored(latent, C.latent, C),), as_stored(rotary, C.rotary, C) if C.rotary else 0)
        gain = tl.full([C.rows], 1.0, tl.float32)
    else:
        query, gain = convert_query(t, latent, rotary, C)
    return query, gain


@triton.jit
def convert_query(t: Tensors, latent: tl.tensor, rotary_at: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Likewise, from the addresses of its rows' two parts."""
    BYTES: tl.constexpr = C.group_width * C.query.bits // 8
    if C.format.tail:
        rotary = load_rows(latent + C.groups * BYTES, C.format.tail, C)
    elif C.rotary:
        rotary = load_rows(rotary_at, C.rotary, C)
    else:
        rotary = tl.zeros([C.rows, 1, RUN], tl.float32)  # which no product takes
    if C.decoder.run > 1:
        groups = load_by_planes(latent, C)
    else:
        groups = [load_rows(latent + group * BYTES, C.group_width, C) for group in C.group_numbers]
    exponent = tl.zeros([C.rows, 1, 1], tl.int32)
    if C.query.full_range and not C.format.operand.full_range:  # bring the row's largest value to 2^14
        exponent = tl.maximum(exponent_of(largest_of(groups, rotary, C)) - 14, -100)
    factor = power_of_two(-exponent)
    if C.decoder.run > 1:
        groups = ([as_operands(plane * factor, C.format.operand, 1, C)[0] for plane in groups],)
    else:
        groups = [as_operands(values * factor, C.format.operand, C.decoder.planes, C) for values in groups]
    if C.format.rotary is None:
        planes = as_operands(rotary * factor, C.format.operand, C.rotary_planes, C)
    else:
        planes = as_operands(rotary * factor, C.format.rotary, 1, C)
    if C.warpgroups:
        room = room_of(t, tl.program_id(0), C) + C.room.query_at
        GROUP: tl.constexpr = 2 * C.rows * C.group_width  # bytes
        groups = [through_memory(room + group * GROUP, groups[group], C) for group in C.group_numbers]
        if C.rotary + C.format.tail:
            planes = through_memory(room + C.groups * GROUP, planes, C)
    return Query(groups, planes), power_of_two(exponent).reshape(C.rows)
