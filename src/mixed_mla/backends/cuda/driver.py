"""Loads cubins and launches them on torch's current stream."""

import contextlib
import ctypes
import struct
from collections.abc import Iterator
from ctypes import byref, c_char_p
from functools import cache
from typing import Any

import torch

from ...data import facts, torch_private
from . import jit
from .jit import Variant, checked

with contextlib.suppress(ImportError):  # then the back end says that it is unavailable
    from cuda.bindings import driver

CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
# A CUlaunchAttribute: programmatic stream serialization, on. See await_last_kernel in csrc/ptx.cuh.
OVERLAP = ctypes.create_string_buffer(struct.pack("I4xi60x", 6, 1))
OVERLAP_AT = ctypes.addressof(OVERLAP)
OVERLAPPING = {"decode", "append"}  # the kernels that wait for the last one themselves


def current_capture(stream: int) -> int:
    """The id of the graph capture that is under way on the current stream, which this is, or 0."""
    if not torch_private.is_capturing():
        return 0
    return int(checked(driver.cuStreamGetCaptureInfo(stream))[1])


architecture = cache(facts.architecture)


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


def permanent_zeros(size: int, device: torch.device) -> int:
    """The address of memory that is zero on return and never freed. A graph capture sees none of this."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with _context(device), contextlib.ExitStack() as undo:
        mode = ctypes.c_int(int(relaxed))  # swapped with the thread's, then back
        exchange = _library().cuThreadExchangeStreamCaptureMode
        exchange(byref(mode))
        undo.callback(exchange, byref(mode))
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        undo.callback(driver.cuStreamDestroy, stream)
        address = checked(driver.cuMemAlloc(size))
        checked(driver.cuMemsetD8Async(address, 0, size, stream))
        checked(driver.cuStreamSynchronize(stream))
        return int(address)


@cache
def _library() -> ctypes.CDLL:
    """For launches, whose many arguments take cuda.bindings microseconds to convert."""
    return ctypes.CDLL("libcuda.so.1")


class Kernel:
    def __init__(self, variant: Variant, device: torch.device, threads: int, shared_bytes: int) -> None:
        self.device, self.threads, self.shared_bytes = device, threads, shared_bytes
        self.overlaps = variant.kernel in OVERLAPPING and torch.cuda.get_device_capability(device) >= (9, 0)
        cubin = jit.cubin(variant)
        with _context(device):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, variant.kernel.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        self.function, self.start = ctypes.c_void_p(int(function)), _library().cuLaunchKernelEx

    def launch(self, blocks: int, stream: int, argument: bytes) -> None:
        """For when the kernel's device is the current one. Its one argument is a struct."""
        config = CONFIG.pack(
            blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream, OVERLAP_AT, self.overlaps
        )
        pointers = byref(c_char_p(argument))
        if self.start(config, self.function, pointers, None):  # a thread with no context fails, harmlessly
            with _context(self.device):
                checked((driver.CUresult(self.start(config, self.function, pointers, None)),))


@cache
def load(variant: Variant, device: torch.device, threads: int, shared_bytes: int = 0) -> Kernel:
    return Kernel(variant, device, threads, shared_bytes)
