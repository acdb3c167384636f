"""The memory through which a launch's blocks merge their partials."""

import torch
from torch import Tensor

from ...formats import LATENT
from . import driver
from .variants import Grid

COUNTER_WORDS = 8  # COUNTER_STRIDE in csrc/partials.cuh

# (device, stream, whether under capture) -> (the capture, its counters, their address)
_counters: dict[tuple[torch.device, int, bool], tuple[int, Tensor, int]] = {}


def partial_bytes(grid: Grid) -> int:
    """Two of csrc/partials.cuh's `Partial` for each block. They come from torch's allocator at each call."""
    return 2 * grid.blocks * grid.shape.rows * (2 * LATENT + 64)


def counter_words(device: torch.device) -> int:
    return (1 + driver.sm_count(device)) * COUNTER_WORDS + 65536


def counters(device: torch.device, stream: int) -> int:
    """The address of zeros that only this stream uses. A launch leaves them zero.

    A graph can be replayed on any stream, so each capture gets its own, which the graph itself zeroes once.
    """
    capture = driver.current_capture(stream)
    key = device, stream, capture != 0
    known = _counters.get(key)
    if known is None or known[0] != capture:
        zeros = torch.zeros(counter_words(device), dtype=torch.int32, device=device)
        fresh = capture, zeros, zeros.data_ptr()
        if known is not None:
            _counters[key] = fresh
        known = _counters.setdefault(key, fresh)  # of two threads that come at once, both get the first's
    return known[2]
