"""The memory through which a launch's blocks merge their partials."""

import threading
from functools import cache

import torch

from ...formats import LATENT
from ..streams import thread_zeros
from . import driver

COUNTER_BYTES = 32  # COUNTER_STRIDE in csrc/partials.cuh
SETS_AT_ONCE = 256  # of counters: about 1 MB

_counters: dict[tuple[torch.device, int, int], int] = {}  # by device, stream and capture
_spare: dict[torch.device, list[int]] = {}
_lock = threading.Lock()


def partial_bytes(device: torch.device, rows: int) -> int:
    """For each SM, two of csrc/partials.cuh's `Partial` and one of csrc/stretch.cuh's `Carry`, which has a third."""
    return driver.sm_count(device) * rows * (3 * (2 * LATENT + 64) + 4 * LATENT + 64)


@cache
def kept_partials(device: torch.device, size: int) -> int:
    """The address of the default stream's, which spares each call 1 to 2 µs in torch's allocator.

    Other streams may be allocating from a graph's pool, where nothing of ours may stay.
    """
    allocate, _ = driver.allocator()
    return allocate(size, 0)


def of_thread(device: torch.device, partial_bytes: int) -> tuple[int, int]:
    """The addresses of counters and of partials for this thread's default stream."""
    start = thread_zeros(device, partial_bytes + counter_bytes(device))
    return start + partial_bytes, start


def counter_bytes(device: torch.device) -> int:
    return (1 + driver.sm_count(device)) * COUNTER_BYTES


def counters(device: torch.device, stream: int, capture: int) -> int:
    """The address of zeros that only this stream uses. A launch leaves them zero.

    A graph can be replayed on any stream and at any time, so each capture gets its own, for good. They lie
    outside torch's allocator: a graph then needs no node to zero them, and its pool holds nothing of ours.
    """
    key = device, stream, capture
    return _counters.get(key) or _assign(key)


def _assign(key: tuple[torch.device, int, int]) -> int:
    device, size = key[0], counter_bytes(key[0])
    with _lock:
        if not _spare.get(device):
            start = driver.permanent_zeros(SETS_AT_ONCE * size, device)
            _spare[device] = list(range(start, start + SETS_AT_ONCE * size, size))
        return _counters.setdefault(key, _spare[device].pop())
