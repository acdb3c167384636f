"""The instructions across lanes, and on 16 bits, that the emulator lacks or reads as RDNA would."""

import numpy as np

from .wave import LANES, LITERAL


def swap(w, i):
    half = 32 if "PERMLANE32" in i.op.name else 16
    first, second, upper = w.read(i.vdst), w.read(i.src0), LANES & half != 0
    first[:, upper], second[:, ~upper] = second[:, ~upper], first[:, upper]
    w.write(i.vdst, first)
    w.write(i.src0, second)


def swizzle(w, i):
    pattern = i.offset1 << 8 | i.offset0
    assert pattern < 0x8000, "only the bit-mask mode"
    sources = LANES & 32 | ((LANES & pattern & 31) | pattern >> 5 & 31) ^ pattern >> 10
    w.write(i.vdst, w.read(i.addr)[:, sources])


def permute(w, i):
    sources = (w.read(i.addr)[0] + (i.offset1 << 8 | i.offset0)) // 4 % 64
    w.write(i.vdst, np.where(w.active[sources], w.read(i.data0, 1, i.acc)[:, sources], 0), i.acc)


def across_lanes(w, i):
    """DPP. A lane with no source takes 0 under bound control, and is otherwise left alone."""
    control, in_row = i.dpp, LANES & 15
    if control < 0x100:
        sources, exists = LANES & ~3 | control >> 2 * (LANES & 3) & 3, LANES >= 0
    elif control < 0x120:
        step = (control & 15) * (1 if control < 0x110 else -1)
        sources, exists = LANES + step, (in_row + step) >> 4 == 0
    else:
        sources = {0x142: (LANES & ~15) - 1, 0x143: np.where(LANES < 32, -1, 31)}[control]
        exists = sources >= 0
    value, name = np.where(exists, w.read(i.vsrc0)[0, sources % 64], 0).astype(np.uint32), i.op.name
    if "MOV" not in name:
        type = {"F32": np.float32, "U32": np.uint32, "I32": np.int32}[name.split("_")[2]]
        operation = {"ADD": np.add, "MAX": np.maximum, "MIN": np.minimum}[name.split("_")[1]]
        value = operation(value.view(type), w.read(i.vsrc1)[0].view(type)).view(np.uint32)
    enabled = (i.row_mask >> (LANES >> 4) & i.bank_mask >> (in_row >> 2) & 1 != 0) & (exists | bool(i.bc))
    w.write(i.vdst, np.where(enabled, value, w.read(i.vdst)))


def _first(w, i):
    return np.full((1, 64), i.literal, np.uint32) if i.src0.offset == LITERAL else w.read(i.src0)


def on_halves(operation):
    def run(w, i):
        w.write(i.vdst, operation(_first(w, i) & 0xFFFF, w.read(i.vsrc1) & 0xFFFF) & 0xFFFF)

    return run


def subtract_pairs(w, i):
    def halves(operand, side):
        picks = np.array([[i.opsel >> side & 1], [i.opsel_hi >> side & 1]])
        return w.read(operand).astype(np.int64) >> 16 * picks & 0xFFFF

    differences = halves(i.src0, 0) - halves(i.src1, 1)
    low, high = (differences.clip(0) if i.clmp else differences & 0xFFFF).astype(np.uint32)
    w.write(i.vdst, (low | high << 16)[None])


def from_fp16(w, i):
    w.write(i.vdst, _first(w, i).astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32))


def to_fp16(w, i):
    w.write(i.vdst, _first(w, i).view(np.float32).astype(np.float16).view(np.uint16).astype(np.uint32))


HANDLERS = {
    "V_PERMLANE": swap,
    "DS_SWIZZLE": swizzle,
    "DS_BPERMUTE": permute,
    "V_MAX_U16_E32": on_halves(np.maximum),
    "V_MIN_U16_E32": on_halves(np.minimum),
    "V_ADD_U16_E32": on_halves(np.add),
    "V_SUB_U16_E32": on_halves(np.subtract),
    "V_LSHLREV_B16_E32": on_halves(lambda count, x: x << (count & 15)),
    "V_LSHRREV_B16_E32": on_halves(lambda count, x: x >> (count & 15)),
    "V_PK_SUB_U16": subtract_pairs,
    "V_CVT_F32_F16_E32": from_fp16,
    "V_CVT_F16_F32_E32": to_fp16,
}
