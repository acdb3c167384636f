"""What a decode launch is told. Addresses are integers, and strides are in bytes."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tensors(NamedTuple):
    """An address of 0 is a tensor that was left out."""

    indptr: tl.int64 = 0
    lengths: tl.int64 = 0
    indices: tl.int64 = 0
    q_indptr: tl.int64 = 0
    data: tl.int64 = 0
    rope: tl.int64 = 0  # of the first token's rotary part, wherever that lives
    scales: tl.int64 = 0
    q: tl.int64 = 0
    q_rope: tl.int64 = 0
    q_scale: tl.int64 = 0
    out: tl.int64 = 0
    lse: tl.int64 = 0
    scratch: tl.int64 = 0


class IndexStrides(NamedTuple):
    outer: tl.int64 = 0
    inner: tl.int64 = 0
    size: tl.int32 = 0  # of an entry: 4 or 8, or 0 if the tensor was left out


class SlotStrides(NamedTuple):
    page: tl.int64 = 0
    slot: tl.int64 = 0


class RowStrides(NamedTuple):
    entry: tl.int64
    query: tl.int64
    head: tl.int64


class Divisor(NamedTuple):
    """`x * factor >> shift` is `x // value` for every x below 2^31."""

    value: tl.int32 = 1
    factor: tl.uint32 = 2**31
    shift: tl.int32 = 31


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


class Crews(NamedTuple):
    """A way to group the programs: see schedule.py."""

    workers: tl.int32
    size: Divisor  # programs to a worker


class Sizes(NamedTuple):
    """What the shapes of a call decide."""

    requests: tl.int32  # under Sparse, each query is one
    heads: Divisor
    q_len: tl.int32  # 0 if q is packed
    queries: tl.int32  # in all requests
    slots: tl.int32
    pages: tl.int32
    planned: Crews  # for the average request
    small: Crews  # for one query, where a packed q's requests may be unlike the average
    stretch: tl.int32  # tokens, in whole tiles: see stretches.py
    data: SlotStrides
    rope: SlotStrides
    scales: SlotStrides
    q: RowStrides
    q_rope: RowStrides
    out: RowStrides
    indptr: IndexStrides = IndexStrides()
    lengths: IndexStrides = IndexStrides()
    q_indptr: IndexStrides = IndexStrides()
    lists: IndexStrides = IndexStrides()  # from list to list of pages or slots
    list_step: tl.int64 = 0
    list_length: tl.int32 = 0  # entries in a row of a page table or of top-k, or in all of a page list
    page_size: Divisor = Divisor()
    last_page: tl.int32 = 0  # whether `lengths` counts only the tokens of the last page
    causal: tl.int32 = 1


class Options(NamedTuple):
    """What a kernel reads only if it was compiled for it."""

    sinks: tl.int64 = 0
    mask: tl.int64 = 0
    mask_entry: tl.int64 = 0  # with the next two, its strides
    mask_query: tl.int64 = 0
    mask_token: tl.int64 = 0


NO_OPTIONS = Options()


@triton.jit
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    """To one address or a vector of them. An aligned one is a multiple of 16."""
    at = address.to(tl.int64).to(tl.pointer_type(TYPE))
    if ALIGNED:
        at = tl.multiple_of(at, 16)
    return at


@tl.core.extern
def of_first_lane(x: tl.tensor, _semantic: object = None) -> tl.tensor:
    symbols = {(tl.int64,): ("llvm.amdgcn.readfirstlane.i64", tl.int64)}
    return tl.core.extern_elementwise("", "", [x], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def uniform(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Tells AMD's compiler that all lanes agree on a scalar. If in doubt, it loops round each buffer load."""
    if C.amd:
        x = of_first_lane(x.to(tl.int64)).to(x.dtype)
    return x


@triton.jit
def quotient(x: tl.tensor, by: Divisor) -> tl.tensor:
    high = tl.umulhi(x.to(tl.uint32) << 1, by.factor.to(tl.uint32))
    return high.to(tl.int32) >> (by.shift - 31)
