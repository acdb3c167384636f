"""The floor: the time that it takes only to read a number of bytes."""

from functools import partial

import torch
from torch import Tensor

from ..backends.cuda import driver, structs
from ..backends.cuda.jit import SOURCES, Variant
from ..runtime import dispatch
from . import timing
from .timing import Call

VARIANTS = [Variant(SOURCES, "read_floor", "sm_90", (("LOAD", load),)) for load in ("__ldg", "__ldcs")]

CELL_BYTES = 16
CELLS_PER_THREAD = 4  # the kernel's IN_FLIGHT
BUFFER = structs.read(SOURCES / "read_floor.cu", "Buffer")


def _hopper_reads(data: Tensor) -> list[Call]:
    device, cells = data.device, data.nbytes // CELL_BYTES
    sms, stream = driver.sm_count(device), torch.cuda.current_stream(device).cuda_stream
    # (blocks, threads): all the threads that the card holds, half of that, and one pass for each block.
    grids = (2 * sms, 1024), (4 * sms, 256), (-(-cells // (256 * CELLS_PER_THREAD)), 256)
    return [
        partial(
            driver.load(variant, device, threads).launch,
            blocks,
            stream,
            BUFFER.pack(cells=data.data_ptr(), count=cells),
        )
        for variant in VARIANTS
        for blocks, threads in grids
    ]


def reads(data: Tensor) -> list[Call]:
    """Ways to read `data`, which the caller keeps alive. A kind of GPU that has no such kernel has none."""
    if data.device.type == "cpu":
        return [data.sum]
    if dispatch.load("hopper").unavailable(data.device) is None:
        return _hopper_reads(data)
    return []


def microseconds(size: int, device: torch.device) -> float | None:
    """The best time of reading `size` bytes. They are random, as a cache's are: zeros draw less power."""
    cells = -(-size // CELL_BYTES)
    data = torch.rand(cells * CELL_BYTES // 4, dtype=torch.float32, device=device)
    return min((timing.microseconds(read, device) for read in reads(data)), default=None)
