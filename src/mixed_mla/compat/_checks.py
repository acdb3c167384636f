"""What the interfaces check in common. Errors call each argument by the original's name."""

from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor

from ..data.facts import Facts, architecture, either

HALVES = (torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BYTES = (torch.uint8, torch.int8)
BLOCK_TOKEN = 656  # bytes of a token in fp8_block


def refuse(**given: bool) -> None:
    """Takes the names of unsupported arguments, each with whether the caller used it."""
    for name, used in given.items():
        if used:
            raise NotImplementedError(f"mixed-mla does not support this value of {name}.")


def expect_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {either([repr(choice) for choice in choices])}.")


def expect(
    name: str,
    tensor: object,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype] = (),
    device: torch.device | None = None,
) -> Tensor:
    """An axis that is given as a word may have any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor.")
    sizes = tensor.shape
    if len(sizes) != len(shape) or any(
        size != wanted and not isinstance(wanted, str) for size, wanted in zip(sizes, shape, strict=True)
    ):
        raise Facts.of(name, tensor).wrong_shape(f"[{', '.join(map(str, shape))}]")
    if dtypes and tensor.dtype not in dtypes:
        Facts.of(name, tensor).expect_dtype(dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {device}.")
    return tensor


def fp8_scale(name: str, scale: Tensor | None, of: str, tensor: Tensor) -> Tensor | None:
    """The one float32 that multiplies an fp8 tensor. A tensor of another type has none."""
    if tensor.dtype not in FP8:
        return None
    if scale is None:
        raise ValueError(f"{of} has dtype {tensor.dtype}, so it needs {name}: one float32 in a tensor.")
    if isinstance(scale, Tensor) and scale.ndim != 1 and scale.numel() == 1:
        scale = scale.view(1)
    return expect(name, scale, (1,), [torch.float32], tensor.device)


@cache
def native_fp8() -> torch.dtype:
    """The codes with which other projects fill a byte tensor on this machine."""
    amd = torch.version.hip and torch.cuda.is_available()
    fnuz = amd and architecture(torch.device("cuda")) == "gfx942"
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def holds_fnuz(tensor: Tensor, native: torch.dtype) -> bool:
    """Whether the codes in a tensor of tokens are e4m3fnuz. Where its dtype does not say, `native` does."""
    return (native if tensor.dtype in BYTES else tensor.dtype) == torch.float8_e4m3fnuz


def block_format(tensor: Tensor, native: torch.dtype) -> str:
    """Of tokens that have a float32 scale for each 128 codes."""
    return "fp8_block_fnuz" if holds_fnuz(tensor, native) else "fp8_block"
