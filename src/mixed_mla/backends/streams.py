"""CUDA's per-thread default stream: one handle that means another stream in each thread.

Nothing that is kept by handle may serve it, and that includes torch's allocator, which would give one
thread the scratch memory that another thread's kernel is still using.
"""

import threading

import torch

from ..data import torch_private

PER_THREAD = 2  # the handle, in CUDA and in HIP

_thread = threading.local()


def on_thread_stream(device: torch.device) -> bool:
    """Whether that is the current stream, outside a capture: a graph has memory of its own."""
    if device.type != "cuda" or torch_private.current_stream(device.index) != PER_THREAD:
        return False
    return not torch_private.is_capturing()


def thread_zeros(device: torch.device, size: int) -> int:
    """The address of memory that was zero at first, and is this thread's until it ends."""
    kept = vars(_thread).setdefault("kept", {})
    if (device, size) not in kept:
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)  # a thread that has ended may have left a kernel at work in it
        kept[device, size] = buffer.zero_()
    return kept[device, size].data_ptr()
