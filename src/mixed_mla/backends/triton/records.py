"""What a program of the first launch tells those of the second that have its number."""

import triton
import triton.language as tl

from .arguments import Tensors, pointer
from .rows import Split
from .scratch import room_of

SPLIT_FIELDS = tl.constexpr(len(Split._fields))


@triton.jit
def own_record(t: Tensors, C: tl.constexpr) -> tl.tensor:
    return pointer(room_of(t, tl.program_id(0), C), tl.int32)


@triton.jit
def clear_record(t: Tensors, C: tl.constexpr) -> None:
    """A split of no workers leaves them nothing to do."""
    tl.store(own_record(t, C), 0)


@triton.jit
def write_record(t: Tensors, split: Split, crew: tl.tensor, berth: tl.tensor, C: tl.constexpr) -> None:
    """`crew` is the size that the programs chose. For `berth`, see pieces.py."""
    fields = own_record(t, C)
    for i in tl.static_range(SPLIT_FIELDS):
        tl.store(fields + i, split[i])
    tl.store(fields + SPLIT_FIELDS, crew)
    tl.store(fields + SPLIT_FIELDS + 1, berth)


@triton.jit
def read_record(t: Tensors, C: tl.constexpr) -> tl.tuple:
    if C.overlaps:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    fields = own_record(t, C)
    split = Split(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2),
        tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5),
    )  # fmt: skip
    return split, tl.load(fields + SPLIT_FIELDS), tl.load(fields + SPLIT_FIELDS + 1)
