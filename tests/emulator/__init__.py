"""Runs the Hopper back end on CPU tensors: its own CUDA source, compiled by g++ over emulated PTX.

That checks layouts, schedules and synchronisation without a card. It says nothing of speed, nor of whether
the PTX means to the hardware what it means here.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
from support import serving_cpu

from mixed_mla.backends import hopper
from mixed_mla.backends.cuda import driver, jit
from mixed_mla.data import torch_private

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-w",
]
FLAGS += ["-fcf-protection=none"] if os.uname().machine == "x86_64" else []
STREAM = 7  # not the default one, so that each launch gets fresh scratch memory
FAILURES = ["", "Python and C++ disagree on the arguments' size", "deadlock", "a read past a tensor's end"]


@functools.cache
def _library(variant):
    sources = [path.read_bytes() for path in sorted(HERE.glob("*.[ch]*"))]
    key = hashlib.sha256(
        repr((variant[1:], FLAGS, sources, jit.sources_of(variant.folder))).encode()
    ).hexdigest()[:32]
    path = jit.cache_directory() / "emulated" / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        names = [f"-DKERNEL={variant.kernel}", f'-DSOURCE="{variant.kernel}.cu"', *variant.flags]
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            folders = [f"-I{folder}" for folder in (HERE, jit.SOURCES, variant.folder)]
            command = ["g++", *FLAGS, *names, *folders, HERE / "main.cpp", "-o", draft]
            subprocess.run(command, check=True)
            draft.replace(path)
    return ctypes.CDLL(str(path))


class Card:
    """`resident` blocks run at once: it may be fewer than the grid's, as beside other work on a real card.

    A launch fails if a copy touches the address `end`.
    """

    def __init__(self, sms=6, resident=64, end=0):
        self.sms, self.resident, self.end = sms, resident, ctypes.c_uint64(end)
        self.busy, self.buffers = threading.Lock(), {}

    def allocate(self, size, stream):
        buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device="cpu")  # NaN in every type
        self.buffers[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    def permanent_zeros(self, size, device):
        address = self.allocate(size, 0)
        self.buffers[address].zero_()
        return address

    def load(self, variant, device, threads, shared_bytes=0):
        def launch(blocks, stream, argument):
            size, shared = ctypes.c_size_t(len(argument)), ctypes.c_size_t(shared_bytes)
            with self.busy:
                outcome = _library(variant).emulate(
                    argument, size, blocks, threads, shared, self.resident, self.end
                )
            assert outcome == 0, FAILURES[outcome]

        return mock.Mock(launch=launch)

    @contextlib.contextmanager
    def plugged_in(self):
        """Within this, `backend="hopper"` takes CPU tensors."""
        stand_ins = {
            "load": self.load,
            "permanent_zeros": self.permanent_zeros,
            "current_capture": lambda _: 0,
        }
        stand_ins |= {"sm_count": lambda _: self.sms, "architecture": lambda _: "sm_90"}
        memory = {"allocate": self.allocate, "free": self.buffers.pop, "current_stream": lambda _: STREAM}
        with (
            mock.patch.multiple(driver, **stand_ins),
            mock.patch.multiple(torch_private, **memory),
            mock.patch.multiple(hopper.scratch, _counters={}, _spare={}, sized=hopper.scratch.Scratch),
            serving_cpu(hopper),
        ):
            yield self
