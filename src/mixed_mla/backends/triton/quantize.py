"""The kernels of `append` and `dequantize`. A program takes a token.

They are compiled for a format's description and match its codec bit for bit. They know no format by name.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...formats import description
from ...formats.int6 import Graded
from .arguments import Divisor, SlotStrides, pointer, quotient
from .elements import ELEMENTS, Element, from_e8m0, power_of_two
from .graded import load_graded, store_graded
from .planes import spread

OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}
GREATEST_EXPONENT = tl.constexpr(description.GREATEST_EXPONENT)


class Transfer(NamedTuple):
    data: tl.int64
    rope: tl.int64
    scales: tl.int64
    slots: tl.int64  # 0 for every slot in order
    latent: tl.int64  # with the next, the unencoded values
    rotary: tl.int64
    data_strides: SlotStrides
    rope_strides: SlotStrides
    scale_strides: SlotStrides
    slots_stride: tl.int64
    latent_stride: tl.int64
    rotary_stride: tl.int64
    slot_count: tl.int32
    wide: tl.int32  # whether the slots are int64
    page_size: Divisor


@dataclass(frozen=True)
class Blocks:
    """As the description has them."""

    size: int
    scale: Element
    apart: bool
    offset: int
    least_exponent: int
    start: int  # bytes from a slot's row, of `scales` or of `data`, to the part's first scale


@dataclass(frozen=True)
class Part:
    """A token's latent values, or its rotary ones, as they are stored."""

    width: int
    element: Element
    one_scale: bool = False
    blocks: Blocks | None = None

    @property
    def padded(self) -> int:
        """In registers, where every width is a power of two."""
        return triton.next_power_of_2(self.width)


@dataclass(frozen=True)
class Encoding:
    latent: Part
    rotary: Part | None
    dtype: tl.dtype  # of the unencoded values
    graded: bool = False  # whether both parts and their scales lie as graded.py has them


def _coded_part(format: description.Format, first: int, width: int) -> Part:
    """Of the values from `first` on."""
    blocks = None
    if given := format.blocks:
        assert width % given.size == 0, "no block has both latent and rotary values"
        assert given.apart or format.rotary, "`rope` is taken to point at a token's last bytes"
        codes = 0 if given.apart else format.coded * format.element.bits // 8
        blocks = Blocks(
            size=given.size,
            scale=ELEMENTS[given.scale.name],
            apart=given.apart,
            offset=given.offset,
            least_exponent=given.least_exponent,
            start=codes + first // given.size * given.scale.bits // 8,
        )
    return Part(width, ELEMENTS[format.element.name], format.one_scale, blocks)


def encoding_of(format: description.Format, dtype: tl.dtype) -> Encoding:
    latent, rotary = format.parts
    if isinstance(format.blocks, Graded):
        element = ELEMENTS[format.element.name]
        return Encoding(Part(latent, element), Part(rotary, element) if rotary else None, dtype, graded=True)
    last = (
        Part(rotary, ELEMENTS[format.rotary.name]) if format.rotary else _coded_part(format, latent, rotary)
    )
    return Encoding(_coded_part(format, 0, latent), last if rotary else None, dtype)


@triton.jit
def slot_of(a: Transfer) -> tl.tensor:
    at = a.slots + tl.program_id(0).to(tl.int64) * a.slots_stride
    narrow = tl.load(pointer(at, tl.int32), (a.slots != 0) & (a.wide == 0), tl.program_id(0))
    return tl.load(pointer(at, tl.int64), a.wide != 0, narrow.to(tl.int64))


@triton.jit
def row_of(a: Transfer, address: tl.tensor, strides: SlotStrides, slot: tl.tensor) -> tl.tensor:
    page = quotient(slot.to(tl.int32), a.page_size).to(tl.int64)
    return address + page * strides.page + (slot - page * a.page_size.value) * strides.slot


@triton.jit
def cells(
    address: tl.tensor, TYPE: tl.constexpr, COUNT: tl.constexpr, ALIGNED: tl.constexpr = True
) -> tl.tensor:
    return pointer(address, TYPE, ALIGNED) + tl.arange(0, COUNT)[None, :]


@triton.jit
def code_cells(row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return cells(row, P.element.cell, P.padded * P.element.bits // P.element.cell.primitive_bitwidth)


@triton.jit
def scale_cells(a: Transfer, slot: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.blocks.apart:
        row = row_of(a, a.scales, a.scale_strides, slot)
    else:
        row = row_of(a, a.data, a.data_strides, slot)
    return cells(row + P.blocks.start, P.blocks.scale.cell, P.padded // P.blocks.size, False)


@triton.jit
def in_memory(at: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Which of the cells of a part, or of its scales, are not padding."""
    return tl.arange(0, at.shape[1])[None, :] < at.shape[1] * P.width // P.padded


@triton.jit
def load_cells(at: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.load(at, in_memory(at, P), 0.0) if P.width < P.padded else tl.load(at)


@triton.jit
def store_cells(at: tl.tensor, x: tl.tensor, P: tl.constexpr) -> None:
    tl.store(at, x, in_memory(at, P) if P.width < P.padded else None)


@triton.jit
def block_scales(x: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """Each block's scale, and its reciprocal. As bits, a NaN is the largest of all magnitudes."""
    peaks = tl.max((x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).reshape(1, x.shape[1] // B.size, B.size), 2)
    exponents = tl.minimum(tl.maximum((peaks + B.offset) >> 23, B.least_exponent), GREATEST_EXPONENT)
    finite = peaks < 0x7F800000
    scales = from_e8m0(tl.where(finite, exponents + 127, 0xFF))
    return scales, tl.where(finite, power_of_two(-exponents), float("nan"))


@triton.jit
def store_part(a: Transfer, slot: tl.tensor, row: tl.tensor, x: tl.tensor, P: tl.constexpr) -> None:
    if P.one_scale:
        x = tl.div_rn(x, tl.load(pointer(a.scales, tl.float32)))
    if P.blocks is not None:
        scales, reciprocals = block_scales(x, P.blocks)
        store_cells(scale_cells(a, slot, P), P.blocks.scale.encode(scales).to(P.blocks.scale.cell), P)
        x *= spread(reciprocals, P.blocks.size)
    store_cells(code_cells(row, P), P.element.encode(x).to(P.element.cell), P)


@triton.jit
def load_part(a: Transfer, slot: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    x = P.element.decode(load_cells(code_cells(row, P), P))
    if P.one_scale:
        x *= tl.load(pointer(a.scales, tl.float32))
    if P.blocks is not None:
        x *= spread(P.blocks.scale.decode(load_cells(scale_cells(a, slot, P), P)), P.blocks.size)
    return x


@triton.jit
def append(a: Transfer, C: tl.constexpr) -> None:
    token, slot = tl.program_id(0).to(tl.int64), slot_of(a)
    latent = load_cells(cells(a.latent + token * a.latent_stride, C.dtype, C.latent.padded, False), C.latent)
    if C.rotary is not None:
        rotary = tl.load(cells(a.rotary + token * a.rotary_stride, C.dtype, C.rotary.width, False))
    if (slot >= 0) & (slot < a.slot_count):
        row = row_of(a, a.data, a.data_strides, slot)
        if C.graded:
            store_graded(row, latent.to(tl.float32), 0 if C.rotary is None else rotary.to(tl.float32), C)
        else:
            store_part(a, slot, row, latent.to(tl.float32), C.latent)
            if C.rotary is not None:
                store_part(a, slot, row_of(a, a.rope, a.rope_strides, slot), rotary.to(tl.float32), C.rotary)


@triton.jit
def gather(a: Transfer, C: tl.constexpr) -> None:
    token, slot = tl.program_id(0).to(tl.int64), slot_of(a)
    nothing = tl.where(slot == -1, 0.0, float("nan"))
    latent = tl.broadcast_to(nothing, (1, C.latent.padded))
    if C.rotary is not None:
        rotary = tl.broadcast_to(nothing, (1, C.rotary.width))
    if (slot >= 0) & (slot < a.slot_count):
        stored = row_of(a, a.data, a.data_strides, slot)
        if C.graded:
            latent = load_graded(stored, 0, C.latent.width, C)
            if C.rotary is not None:
                rotary = load_graded(stored, C.latent.width, C.rotary.width, C)
        else:
            latent = load_part(a, slot, stored, C.latent)
            if C.rotary is not None:
                rotary = load_part(a, slot, row_of(a, a.rope, a.rope_strides, slot), C.rotary)
    row = cells(a.latent + token * a.latent_stride, C.dtype, C.latent.padded)
    store_cells(row, latent.to(C.dtype), C.latent)
    if C.rotary is not None:
        tl.store(cells(a.rotary + token * a.rotary_stride, C.dtype, C.rotary.width), rotary.to(C.dtype))
