"""A wave's state, as arrays over the emulator's own buffers."""

import ctypes
import math
from functools import lru_cache

import numpy as np
from test.mockgpu.amd import emu

LANES = np.arange(64)
M0, EXEC, LITERAL, VECTORS = 124, 126, 255, 256  # operand numbers


MEMORY = np.frombuffer((ctypes.c_uint8 * 2**47).from_address(1), np.uint8)  # the process's, from address 1


def array_at(address, dtype, *shape):
    return MEMORY[address - 1 :][: np.dtype(dtype).itemsize * math.prod(shape)].view(dtype).reshape(shape)


@lru_cache(maxsize=64)
class Wave:
    """Of buffers at these addresses."""

    def __init__(self, scalars, vectors, lds, accumulators):
        self.name = scalars
        self.s = array_at(scalars, np.uint32, emu.SGPR_COUNT)
        self.pc = self.s[emu.PC_LO_IDX :][:2].view(np.uint64)
        self.lds = array_at(lds, np.uint8, 160 << 10)
        self.files = [array_at(file, np.uint32, 256, 64) for file in (vectors, accumulators)]

    @property
    def active(self):
        return np.unpackbits(self.s[EXEC:][:2].view(np.uint8), bitorder="little").view(bool)

    def read(self, operand, count=1, file=0):
        """`[count, lanes]`. A constant fills them all."""
        number = getattr(operand, "offset", operand)
        assert number != LITERAL
        if number < VECTORS:
            return np.full((count, 64), self.s[number], np.uint32)
        return self.files[file][number - VECTORS :][:count].copy()

    def write(self, operand, rows, file=0):
        np.copyto(self.files[file][operand.offset - VECTORS :][: len(rows)], rows, "unsafe", self.active)


def by_lane(rows, dtype):
    return np.ascontiguousarray(rows.T).view(dtype)


def by_register(values):
    return np.ascontiguousarray(values).view(np.uint32).T
