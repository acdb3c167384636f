"""Which peers can be imported."""

import importlib
import warnings
from functools import cache
from types import ModuleType

MODULES = {
    "FlashMLA": ("flash_mla", "sgl_kernel.flash_mla"),
    "FlashInfer": ("flashinfer",),
    "FlashAttention-3": ("vllm.vllm_flash_attn", "flash_attn_interface"),
    "PyTorch": ("torch",),
}


@cache
def imported(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as failure:  # a build for another torch or CUDA fails in many ways
        if not (isinstance(failure, ModuleNotFoundError) and f"{name}.".startswith(f"{failure.name}.")):
            warnings.warn(f"{name} is installed, but cannot be imported: {failure!r}", stacklevel=1)
        return None


@cache
def find(peer: str) -> ModuleType | None:
    """The original, not our interface of the same name. vLLM may be built with FlashAttention-2 alone."""
    for module in filter(None, map(imported, MODULES[peer])):
        if not module.__name__.startswith("mixed_mla") and vars(module).get("FA3_AVAILABLE", True):
            return module
    return None
