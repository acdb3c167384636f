"""Compiles a kernel for exactly the types that it declares, and keeps it.

Triton's own launch would look at each argument's value at each call, and compile again for some.
"""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

Launch = Callable[..., None]


@cache
def describe(device: torch.device) -> tuple[str, int]:
    """The architecture's name, and the count of SMs."""
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return name, card.multi_processor_count


class Constants:
    """An object's public attributes, as kernels need them, and in turn those of each dataclass among them.

    They are all in the key of Triton's disk cache. So is the code of a jit function among them, with all that
    it calls: Triton itself follows only the functions that a kernel names.
    """

    def __init__(self, source: object) -> None:
        keys = {}
        for name in dir(source):
            if name.startswith("_") or inspect.isroutine(value := getattr(source, name)):
                continue
            value = Constants(value) if is_dataclass(value) else value
            keys[name] = value.cache_key if isinstance(value, triton.JITFunction) else value
            wrapped = tl.tuple([*map(tl.constexpr, value)]) if type(value) is tuple else tl.constexpr(value)
            setattr(self, name, wrapped)
        self.cache_key = hashlib.sha256(repr(keys).encode()).hexdigest()

    def __repr__(self) -> str:
        return self.cache_key


def _type_of(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        return annotation(*map(_type_of, annotation.__annotations__.values()))
    return annotation.mangle() if isinstance(annotation, tl.dtype) else "constexpr"


def compile_kernel(function: Any, constant: object, arch: str, **options: object) -> CompiledKernel:
    """A kernel's last parameter is its one constant."""
    signature = {name: _type_of(function.fn.__annotations__[name]) for name in function.arg_names}
    kind = triton.experimental.gluon._runtime.GluonASTSource if function.is_gluon() else ASTSource
    source = kind(function, signature, {function.arg_names[-1]: Constants(constant)})
    target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)
    defaults = {"enable_fp_fusion": True}  # Triton 3.9 says that its own will change
    return triton.compile(source, target, defaults | options)


@cache
def load(function: Any, constant: object, device: torch.device, **options: object) -> Launch:
    """`launch(grid, *arguments)`, queued where torch's own work on the device would be."""
    with torch.cuda.device(device):
        compiled = compile_kernel(function, constant, describe(device)[0], **options)
        compiled[1, 1, 1]  # loads it

    def launch(grid: tuple[int, int, int], *arguments: object) -> None:
        if torch.cuda.current_device() == device.index:
            return compiled[grid](*arguments, None)
        with torch.cuda.device(device):
            return launch(grid, *arguments)

    return launch
