"""The memory through which a launch's blocks merge their partials."""

import threading
from functools import cache

import torch

from ...data import torch_private
from ..cuda import driver
from ..streams import PER_THREAD, thread_zeros
from .arguments import SCRATCH

COUNTER_BYTES = 32  # COUNTER_STRIDE in csrc/partials.cuh
ROW_WEIGHT_BYTES = 64  # as there
OWN_PARTIALS, POOLED = 2, 9  # as in csrc/shared.cuh and csrc/cuts.cuh
SETS_AT_ONCE = 256  # of counters: about 1 MB

_counters: dict[tuple[torch.device, int, int], int] = {}  # by device, stream and capture
_spare: dict[torch.device, list[int]] = {}
_lock = threading.Lock()


class Scratch:
    """Of one size, on one device."""

    def __init__(self, device: torch.device, rows: int, latent: int, invariant: bool) -> None:
        sms = driver.sm_count(device)
        # For each SM, some of partials.cuh's `Partial`, and stretch.cuh's `Carry`, which has one more.
        partials = 1 + (POOLED if invariant else OWN_PARTIALS)
        partial_row, sums_row = 2 * latent + ROW_WEIGHT_BYTES, 4 * latent + ROW_WEIGHT_BYTES
        self.device, self.partial_bytes = device, sms * rows * (partials * partial_row + sums_row)
        self.counter_bytes = (1 + sms) * COUNTER_BYTES
        self.total_bytes = self.partial_bytes + self.counter_bytes
        self._of_default_stream: tuple[bytes, int] | None = None

    def take(self, stream: int) -> tuple[bytes, int]:
        """The kernel's `Scratch`, and an address to free after the launch, or 0.

        The default stream keeps its own, which spares each call 1 to 2 µs in torch's allocator. Other streams
        may be allocating from a graph's pool, where nothing of ours may stay.
        """
        if not stream:  # it is never captured
            if self._of_default_stream is None:
                self._of_default_stream = self._borrow(0, 0)[0], 0
            return self._of_default_stream
        capture = driver.current_capture(stream)
        if stream == PER_THREAD and not capture:
            partials = thread_zeros(self.device, self.total_bytes)
            return SCRATCH.pack(partials=partials, counters=partials + self.partial_bytes), 0
        return self._borrow(stream, capture)

    def _borrow(self, stream: int, capture: int) -> tuple[bytes, int]:
        counters = self._counters(stream, capture)
        partials = torch_private.allocate(self.partial_bytes, stream)
        return SCRATCH.pack(partials=partials, counters=counters), partials

    def _counters(self, stream: int, capture: int) -> int:
        """The address of zeros that only this stream uses. A launch leaves them zero.

        A graph can be replayed on any stream and at any time, so each capture gets its own, for good. They
        lie outside torch's allocator, so a graph needs no node to zero them and its pool keeps none.
        """
        device, size = self.device, self.counter_bytes
        if address := _counters.get(key := (device, stream, capture)):
            return address
        with _lock:
            if not _spare.get(device):
                start = driver.permanent_zeros(SETS_AT_ONCE * size, device)
                _spare[device] = list(range(start, start + SETS_AT_ONCE * size, size))
            return _counters.setdefault(key, _spare[device].pop())


sized = cache(Scratch)
