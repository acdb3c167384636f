"""Runs AMD machine code on CPU tensors, in tinygrad's CDNA emulator. docs/cdna4.md says how to get that."""

import contextlib
import ctypes
import struct
import threading
from functools import cache
from types import SimpleNamespace
from unittest import mock

import interpreter
import numpy as np
from support import serving_cpu
from test.mockgpu.amd import emu
from tinygrad.runtime.support.elf import elf_loader

from mixed_mla.backends import cdna4
from mixed_mla.backends.cdna4 import plan
from mixed_mla.backends.triton import jit

from . import lanes, memory, products
from .wave import Wave

CODES = {"i64": "q", "u64": "Q", "i32": "i", "u32": "I", "fp32": "f"}
ALL_LDS = 0x1FF << 15  # in the kernel's second resource word
HANDLERS = lanes.HANDLERS | memory.HANDLERS | products.HANDLERS  # by the start of an instruction's name
theirs = emu._decode_at


def _scalars(values, types):
    for value, type in zip(values, types.values(), strict=False):
        if isinstance(value, tuple):
            yield from _scalars(value, type.__annotations__)
        else:
            yield CODES[type.mangle()], value


class _Fields:
    """An instruction's, each decoded once."""

    def __init__(self, instruction):
        self.instruction = instruction

    def __getattr__(self, name):
        return vars(self).setdefault(name, getattr(self.instruction, name))


@cache  # the code of a loaded kernel is never freed
def _decode_at(pc, arch):
    instruction = emu.decode_inst(ctypes.string_at(pc, 16), arch)
    name, kind = emu._op_name(instruction), type(instruction)
    handler = next((own for start, own in HANDLERS.items() if name.startswith(start)), None)
    if hasattr(kind, "dpp"):
        handler = lanes.across_lanes
    if handler is None or "SDWA" in kind.__name__:
        return theirs(pc, arch)

    fields, size = _Fields(instruction), instruction.size()

    def run(*buffers):
        wave = Wave(*[buffer.value for buffer in buffers])
        handler(wave, fields)
        wave.pc += size

    return (SimpleNamespace(arg=SimpleNamespace(globals=(0, 1, 3, 5))), SimpleNamespace(fxn=run)), instruction


_running = threading.Lock()


@cache
def _load(function, constant, arch, **options):
    compiled = jit.compile_kernel(function, constant, arch, **options)
    image, sections, _ = elf_loader(compiled.asm["hsaco"])
    code = ctypes.create_string_buffer(bytes(image) + bytes(64))
    descriptor = next(section.header.sh_addr for section in sections if section.name == ".rodata")
    _, private, size, _, entry = struct.unpack_from("IIIIq", image, descriptor)
    resources, wanted = struct.unpack_from("IH", image, descriptor + 52)
    before = [0] * (4 * (wanted & 1) + (wanted & 2) + (wanted >> 1 & 2))  # registers ahead of the arguments'

    def launch(grid, *arguments):
        codes, values = zip(*_scalars(arguments, function.fn.__annotations__), strict=True)
        packed = ctypes.create_string_buffer(struct.pack("".join(codes), *values), size + 64)
        at, start = ctypes.addressof(packed), ctypes.addressof(code) + descriptor + entry
        block, registers = (64 * compiled.metadata.num_warps, 1, 1), [*before, at % 2**32, at >> 32]
        with _running, np.errstate(all="ignore"), mock.patch.object(emu, "_decode_at", _decode_at):
            emu.run_asm(start, len(image), *grid, *block, at, resources | ALL_LDS, private, "cdna", registers)

    return launch


class Card(interpreter.Card):
    def __init__(self, arch="gfx950", sms=2):
        super().__init__(arch, sms)

    def load(self, function, constant, device, **options):
        return _load(function, constant, self.arch, **options)

    @contextlib.contextmanager
    def plugged_in(self):
        """Within this, `backend="cdna4"` and `backend="triton"` take CPU tensors."""
        with super().plugged_in(), mock.patch.object(plan, "load", self.load), serving_cpu(cdna4):
            yield self
