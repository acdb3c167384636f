"""Loads cubins and launches them on torch's current stream."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from . import jit
from .jit import Variant, checked

with contextlib.suppress(ImportError):  # then the back end says that it is unavailable
    from cuda.bindings import driver

ARGUMENT_BYTES = 1024  # more than any kernel's one argument, a struct


class _Arguments(threading.local):
    """A launch releases the GIL while it reads these, so each thread has its own."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(ARGUMENT_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointers)


_arguments = _Arguments()


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def current_capture(stream: int) -> int:
    """The id of the graph capture that is under way on the stream, or 0."""
    if not stream:  # the default stream cannot be captured
        return 0
    status, capture = checked(driver.cuStreamGetCaptureInfo(stream))[:2]
    return int(capture) if status else 0


def allocate(size: int, device: torch.device, stream: int) -> int:
    """An address from torch's allocator, without the cost of making a tensor."""
    if torch._C._cuda_getDevice() == device.index:
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    return torch.cuda.caching_allocator_alloc(size, device, stream)


def free(address: int) -> None:
    """Work that is already on the stream may still use the memory."""
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


@cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _primary_context(index: int) -> Any:
    torch.cuda.init()
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextlib.contextmanager
def _context(device: torch.device) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(_primary_context(device.index)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


class Kernel:
    def __init__(self, variant: Variant, device: torch.device, threads: int, shared_bytes: int) -> None:
        self.device, self.threads, self.shared_bytes = device, threads, shared_bytes
        cubin = jit.cubin(variant)
        with _context(device):
            module = checked(driver.cuModuleLoadData(cubin))
            self.function = checked(driver.cuModuleGetFunction(module, variant.kernel.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))

    def launch(self, blocks: int, stream: int, layout: struct.Struct, *fields: object) -> None:
        """The kernel's one argument is `fields`, packed by `layout`."""
        layout.pack_into(_arguments.buffer, 0, *fields)
        call = (
            self.function,
            blocks,
            1,
            1,
            self.threads,
            1,
            1,
            self.shared_bytes,
            stream,
            _arguments.address,
            0,
        )
        # The usual case is tried first. It fails, harmlessly, in a thread that has no context yet.
        if torch._C._cuda_getDevice() != self.device.index or driver.cuLaunchKernel(*call)[0]:
            with _context(self.device):
                checked(driver.cuLaunchKernel(*call))


@cache
def load(variant: Variant, device: torch.device, threads: int, shared_bytes: int = 0) -> Kernel:
    return Kernel(variant, device, threads, shared_bytes)
