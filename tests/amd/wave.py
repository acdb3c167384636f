"""A wave's state, as arrays over the emulator's own buffers."""

import ctypes

import numpy as np
from test.mockgpu.amd import emu

LANES = np.arange(64)
M0, EXEC, LITERAL, VECTORS = 124, 126, 255, 256  # operand numbers


def array_at(address, dtype, *shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)


class Wave:
    def __init__(self, scalars, vectors, lds, accumulators):
        self.name = scalars.value
        self.s = array_at(scalars.value, np.uint32, emu.SGPR_COUNT)
        self.lds = array_at(lds.value, np.uint8, 160 << 10)
        self.files = [array_at(file.value, np.uint32, 256, 64) for file in (vectors, accumulators)]
        self.active = np.unpackbits(self.s[EXEC:][:2].view(np.uint8), bitorder="little").astype(bool)

    def read(self, operand, count=1, file=0):
        """`[count, lanes]`. A constant fills them all."""
        number = getattr(operand, "offset", operand)
        assert number != LITERAL
        if number < VECTORS:
            return np.full((count, 64), self.s[number], np.uint32)
        return self.files[file][number - VECTORS :][:count].copy()

    def write(self, operand, rows, file=0):
        self.files[file][operand.offset - VECTORS :][: len(rows), self.active] = rows[:, self.active]


def by_lane(rows, dtype):
    return np.ascontiguousarray(rows.T).view(dtype)


def by_register(values):
    return np.ascontiguousarray(values).view(np.uint32).T
