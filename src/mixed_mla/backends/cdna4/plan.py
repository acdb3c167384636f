"""The one launch of a decode call."""

from functools import cache
from typing import Any

import torch

from ..triton.arguments import Sizes, Tensors
from ..triton.division import divide_among, programs_of
from ..triton.jit import Launch, load
from .attend import attend_cdna4
from .hints import hinting
from .merging import COUNTER_BYTES, PARTIAL_BYTES
from .shapes import WAVES, Variant

# With 2 waves to a SIMD there are 256 registers, and with no more than those the matrix instructions write
# ordinary ones. A fused multiply would leave a score apart from the peak that was taken of it.
COMPILER = {"num_warps": WAVES.value, "waves_per_eu": 2, "enable_fp_fusion": False}


def divide(variant: Variant, requests: int, queries: int, heads: int, sms: int) -> dict[str, Any]:
    programs = sms * variant.format.programs_per_cu
    division = divide_among(programs, variant.rows, requests, queries, heads)
    return division | {"stretch": 0}  # softmax.py needs none


def scratch_bytes(variant: Variant, sizes: Sizes) -> int:
    """Each program's counter, and then its two partials."""
    return programs_of(sizes) * (COUNTER_BYTES.value + 2 * PARTIAL_BYTES.value)


@cache
def kept_counters(size: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=device)


def on_default_stream(device: torch.device) -> bool:
    return device.type != "cuda" or not torch.cuda.current_stream(device).cuda_stream


def launcher(variant: Variant, sizes: Sizes, device: torch.device) -> Launch:
    """The launch takes addresses by the names of `Tensors`, and optionally scratch that was zero at first.

    Only the default stream keeps counters. Another may be allocating from a graph's pool, where nothing of
    ours may stay, so it zeroes new ones.
    """
    with hinting():
        start = load(attend_cdna4, variant, device, **COMPILER)
    programs = programs_of(sizes)
    counter_bytes = programs * COUNTER_BYTES.value
    partial_bytes = scratch_bytes(variant, sizes) - counter_bytes

    def launch(softmax_scale: float, scratch: int = 0, /, **addresses: int) -> None:
        if scratch:
            counters, partials = scratch, scratch + counter_bytes
        else:
            make = kept_counters if on_default_stream(device) else kept_counters.__wrapped__
            buffers = (
                make(counter_bytes, device),
                torch.empty(partial_bytes, dtype=torch.uint8, device=device),
            )
            counters, partials = (buffer.data_ptr() for buffer in buffers)
        start((programs, 1, 1), Tensors(**addresses, scratch=partials), sizes, softmax_scale, counters)

    return launch
