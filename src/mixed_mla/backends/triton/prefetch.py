"""Starts a tile of 16-bit values on its way to L2, on NVIDIA's cards."""

import triton
import triton.language as tl

from .arguments import Sizes, SlotStrides, Tensors
from .words import Place

LINE_BYTES = tl.constexpr(128)


@triton.jit
def prefetch_rows(
    address: tl.tensor, strides: SlotStrides, place: Place, BYTES: tl.constexpr, C: tl.constexpr
) -> None:
    """The first so many bytes of each token that is there."""
    tl.static_assert(C.runs)
    start = address + place.page.to(tl.int64) * strides.page + place.in_page.to(tl.int64) * strides.slot
    rows = tl.arange(0, C.tokens) * strides.slot.to(tl.int32)
    lines = start + (rows[:, None] + LINE_BYTES * tl.arange(0, triton.cdiv(BYTES, LINE_BYTES))[None, :])
    tl.inline_asm_elementwise(
        "{.reg .pred real; setp.ne.b32 real, $2, 0; @real prefetch.global.L2 [$1];} // $0",
        "=r,l,r", [lines, place.real[:, None].to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_tile(t: Tensors, s: Sizes, place: Place, C: tl.constexpr) -> None:
    prefetch_rows(t.data, s.data, place, 2 * C.latent, C)
    if C.rotary:
        prefetch_rows(t.rope, s.rope, place, 2 * C.rotary, C)
