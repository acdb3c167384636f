"""How long a call takes when none of its data is in the processor's caches."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..data.torch_private import occupy_sm

Call = Callable[[], object]

GPU_REPEATS, GPU_FLUSH_BYTES = 25, 1 << 30  # a read this long also hides the host's work of queueing a call
CPU_REPEATS, CPU_FLUSH_BYTES = 5, 1 << 28
HOST_ROUNDS, HOST_CALLS = 5, 30  # a round must fit the launch queue, which holds about 1,000 kernels
BUSY_CYCLES = 8_000_000  # over 4 ms: they outlast the read and the call


@cache
def _ballast(device: torch.device) -> Tensor:
    """Summed to empty the caches. A write would leave dirty lines, to be written back in the timed call."""
    size = GPU_FLUSH_BYTES if device.type == "cuda" else CPU_FLUSH_BYTES
    return torch.ones(size // 4, dtype=torch.float32, device=device)


def method(device: torch.device, layers: int = 0) -> str:
    """With `layers`, that of a step."""
    if device.type == "cuda":
        calls = f"replays of a graph of {layers} layers" if layers else "calls"
        return (
            f"median of {GPU_REPEATS} {calls} between events, "
            f"each queued behind a {GPU_FLUSH_BYTES >> 30} GB read that empties L2"
        )
    calls = f"passes over {layers} layers, with no graph" if layers else "calls"
    flush = f"a {CPU_FLUSH_BYTES >> 20} MB read that empties the caches"
    return f"median of {CPU_REPEATS} {calls}, each after {flush}"


def microseconds(call: Call, device: torch.device | str = "cuda") -> float:
    """The median time of `call`, which runs once untimed. On a GPU it must use the current stream."""
    device = torch.device(device)
    if device.type != "cuda":
        call()
        return statistics.median(_cpu_microseconds(call, _ballast(device)) for _ in range(CPU_REPEATS))
    with torch.cuda.device(device):
        ballast = _ballast(torch.device("cuda", torch.cuda.current_device()))
        stream = torch.cuda.current_stream()
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(GPU_REPEATS)]
        call()
        for start, end in pairs:
            ballast.sum()
            start.record(stream)
            call()
            end.record(stream)
        torch.cuda.synchronize()
        return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)


@cache
def _side_streams(count: int, device: torch.device) -> list[torch.cuda.Stream]:
    """The same for us and each peer, since streams share a few hardware queues."""
    return [torch.cuda.Stream(device) for _ in range(count)]


def microseconds_beside(call: Call, busy_sms: int, device: torch.device) -> float:
    """The same on a GPU, while so many other streams each keep an SM busy, as a collective would."""
    with torch.cuda.device(device):
        ballast, times = _ballast(torch.device("cuda", torch.cuda.current_device())), []
        others = _side_streams(busy_sms, device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        for _ in range(GPU_REPEATS):
            torch.cuda.synchronize()
            for other in others:
                with torch.cuda.stream(other):
                    occupy_sm(BUSY_CYCLES)
            ballast.sum()
            start.record()
            call()
            end.record()
            start.synchronize()
            began_beside = not any(other.query() for other in others)
            torch.cuda.synchronize()
            if began_beside:
                times.append(start.elapsed_time(end))
        if not times:
            raise RuntimeError("The call never began while the other streams were busy.")
        return 1e3 * statistics.median(times)


def _cpu_microseconds(call: Call, ballast: Tensor) -> float:
    ballast.sum()
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def host_microseconds(call: Call, device: torch.device | str = "cuda") -> float:
    """The median wall time that it takes to queue `call` on a GPU, without waiting for the result."""
    times = []
    for _ in range(HOST_ROUNDS):
        torch.cuda.synchronize(device)
        for _ in range(HOST_CALLS):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    torch.cuda.synchronize(device)
    return 1e6 * statistics.median(times)
