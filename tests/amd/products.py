"""The matrix instructions and the conversions that the emulator lacks or gets wrong."""

import re

import numpy as np
import torch

from mixed_mla.formats.elements import E2M1_SIZES

from .wave import by_lane

FP4 = np.array([*E2M1_SIZES, *(-x for x in E2M1_SIZES)], np.float32)
FP8 = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)
SATURATE = 23 << 6 | 1  # bit 23 of the mode register
E4M3, E2M1 = 0, 4  # as an operand's format is encoded


def _by_row(values, size):
    """`[lanes, n]` as `[size, depth]`: each `size` lanes hold the next n of every row."""
    return values.astype(np.float64).reshape(64 // size, size, -1).transpose(1, 0, 2).reshape(size, -1)


def _add(w, i, result):
    """A lane has one column, and four rows at a time."""
    size = len(result)
    rows = result.reshape(-1, 64 // size, 4, size).transpose(0, 2, 1, 3).reshape(-1, 64)
    rows = rows + w.read(i.src2, len(rows), i.acc_cd).view(np.float32)
    w.write(i.vdst, rows.astype(np.float32).view(np.uint32), i.acc_cd)


def product(w, i):
    def matrix(operand, file):
        halves = by_lane(w.read(operand, 4 if "X32" in i.op.name else 2, file), np.uint16)
        wide = (halves.astype(np.uint32) << 16).view(np.float32)
        return _by_row(wide if "BF16" in i.op.name else halves.view(np.float16), 16)

    _add(w, i, matrix(i.src0, i.acc & 1) @ matrix(i.src1, i.acc >> 1).T)


def scaled_product(w, i):
    """A lane has one block's scale. It has that block in FP4, and in fp8 half of each of two others."""
    size = int(re.search(r"_(\d+)X", i.op.name)[1])

    def matrix(operand, file, format, scale, side):
        codes = by_lane(w.read(operand, {E4M3: 8, E2M1: 4}[format], file), np.uint8)
        if format == E4M3:
            values = np.hstack([_by_row(FP8[half], size) for half in np.hsplit(codes, 2)])
        else:
            values = _by_row(FP4[np.stack([codes & 15, codes >> 4], -1)].reshape(64, 32), size)
        byte = (i.opsel >> side & 1) + 2 * (i.opsel_hi >> side & 1)
        return values * _by_row(E8M0[w.read(scale).T >> 8 * byte & 255], size).repeat(32, 1)

    left = matrix(i.src0, i.acc & 1, i.cbsz, i.scale_src0, 0)
    _add(w, i, left @ matrix(i.src1, i.acc >> 1, i.blgp, i.scale_src1, 1).T)


def _scale(w, operand):
    return (w.read(operand)[0] & 0x7F800000).view(np.float32)


def widen(w, i):
    to, source = i.op.name.split("_")[-2:]
    table, bits, part = (FP4, 4, i.opsel & 3) if source == "FP4" else (FP8, 8, i.opsel & 1)
    codes = w.read(i.src0).T >> bits * (2 * part + np.arange(2)) & (1 << bits) - 1
    pairs = torch.from_numpy(table[codes] * _scale(w, i.src1)[:, None])
    pairs = pairs.to({"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}[to])
    w.write(i.vdst, pairs.view(torch.int32).numpy().view(np.uint32).T)


def narrow(w, i):
    """Two float32 to e4m3, in one half of the result."""
    values = np.concatenate([w.read(i.src0), w.read(i.src1)]).view(np.float32) / _scale(w, i.src2)
    assert not i.abs and not i.neg
    low, high = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy().astype(np.uint32)
    shift = 16 * (i.opsel >> 3)
    w.write(i.vdst, w.read(i.vdst) & np.uint32(0xFFFF0000 >> shift) | (low | high << 8) << shift)


def to_bf16(w, i):
    assert not i.abs and not i.neg
    values = np.concatenate([w.read(i.src0), w.read(i.src1)]).T.copy().view(np.float32)
    w.write(i.vdst, torch.from_numpy(values).bfloat16().view(torch.int32).numpy().view(np.uint32).T)


def set_mode(w, i):
    """Triton has conversions saturate. Ours are all in range, and here one that is not gives NaN."""
    assert i.simm16 == SATURATE


HANDLERS = {
    "S_SETREG_IMM32_B32": set_mode,
    "V_MFMA_SCALE": scaled_product,
    "V_MFMA_F32_16X16X": product,
    "V_CVT_SCALEF32_PK_FP8_F32": narrow,
    "V_CVT_SCALEF32_PK": widen,
    "V_CVT_PK_BF16_F32": to_bf16,
}
