"""Every private name of torch's that we use. A release that lacks one gets the slower, public way."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.hooks import RemovableHandle


def _has(path: str, owner: object = torch) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True


def _function(path: str, public: Callable[..., Any]) -> Callable[..., Any]:
    return attrgetter(path)(torch) if _has(path) else public


# These spare a launch a microsecond or more each. Devices are indices, and streams are handles.
current_device = _function("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _function(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_capturing = _function("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
# Memory with no tensor to make, on the current device. Work on the stream may still use what is freed.
allocate = _function(
    "_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
free = _function("_C._cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete)


def _scan_for(cycles: int) -> None:
    """One block sums these columns from top to bottom, and a row takes it 100 cycles or so."""
    torch.zeros(cycles // 100, 2, device="cuda").cumsum(0)


# Keeps one SM busy for about so many cycles, on the current stream.
occupy_sm = _function("cuda._sleep", _scan_for)


def tensor_maker(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`make(shape, strides, dtype)`, for when `device` is the current one. It allocates as Inductor does."""
    empty = partial(torch.empty_strided, device=device)
    return _function(
        f"_C._dynamo.guards._empty_strided_{device.type}",
        lambda shape, strides, dtype: empty(shape, strides, dtype=dtype),
    )


def _others(*handles: RemovableHandle) -> bool:
    """Removes these hooks, and says whether there are others beside them."""
    for handle in handles:
        handle.remove()
    return any(handle.hooks_dict_ref() for handle in handles)


_HOOKS_SHOW = _has("_forward_hooks", nn.Module()) and _has("_forward_pre_hooks", nn.Module())
_GLOBAL_HOOKS_SHOW = all(_has(f"nn.modules.module._global_forward_{x}") for x in ("hooks", "pre_hooks"))
_VERSION_SHOWS = _has("Tensor._version")
_LEVEL_SHOWS = _has("_current_level", forward_ad)


def has_forward_hooks(module: nn.Module) -> bool:
    if _HOOKS_SHOW:
        return bool(module._forward_hooks or module._forward_pre_hooks)
    return _others(module.register_forward_hook(print), module.register_forward_pre_hook(print))


def has_global_forward_hooks() -> bool:
    every = nn.modules.module
    if _GLOBAL_HOOKS_SHOW:
        return bool(every._global_forward_hooks or every._global_forward_pre_hooks)
    return _others(every.register_module_forward_hook(print), every.register_module_forward_pre_hook(print))


def version_of(tensor: Tensor) -> object:
    """Two of these are equal only if the tensor was not changed in place between them."""
    return tensor._version if _VERSION_SHOWS else object()


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is under way."""
    if _LEVEL_SHOWS:
        return forward_ad._current_level >= 0
    try:
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    except RuntimeError:
        return False
    return True
