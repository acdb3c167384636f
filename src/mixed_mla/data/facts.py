"""What the host knows of a tensor without reading it, and the checks that need nothing more."""

import math
from collections.abc import Collection, Sequence
from operator import mul
from typing import Any, NamedTuple

import torch

ALIGNMENT = 16  # bytes: the widest access that a kernel makes
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_COUNT = 2**31 - 1  # of slots, indices and query rows: kernels count them in 32 bits
MAX_LENGTH = 2**30  # tokens in a request

# `Facts` as a plain tuple, which is quicker to make. None stands for an argument that was left out.
Raw = tuple[Any, ...] | None


def raw(name: str, tensor: torch.Tensor | None) -> Raw:
    if tensor is None:
        return None
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT
    except AttributeError:
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor.") from None


def extent_of(tensor: Raw) -> int:
    """Bytes from the first element to past the last."""
    if tensor is None or 0 in tensor[0]:
        return 0
    shape, strides, dtype = tensor[:3]
    return (sum(map(mul, shape, strides)) - sum(strides) + 1) * dtype.itemsize


def either(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def architecture(gpu: torch.device) -> str:
    card = torch.cuda.get_device_properties(gpu)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


class Facts(NamedTuple):
    name: str  # the argument, as errors call it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; 0 on an axis of size 1, where torch's stride is arbitrary
    dtype: torch.dtype
    device: torch.device
    skew: int  # the address modulo ALIGNMENT

    @classmethod
    def required(cls, name: str, facts: Raw) -> "Facts":
        if facts is None:
            raise TypeError(f"{name} is None; expected a torch.Tensor.")
        shape, strides, dtype, device, skew = facts
        size = dtype.itemsize
        strides = tuple([stride * size if n > 1 else 0 for n, stride in zip(shape, strides)])  # noqa: B905
        return cls(name, tuple(shape), strides, dtype, device, skew)

    @classmethod
    def optional(cls, name: str, facts: Raw) -> "Facts | None":
        return None if facts is None else cls.required(name, facts)

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Facts":
        return cls.required(name, raw(name, tensor))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def aligned(self) -> bool:
        """Whether every row starts on an ALIGNMENT boundary."""
        return 0 in self.shape or math.gcd(ALIGNMENT, self.skew, *self.strides[:-1]) == ALIGNMENT

    @property
    def extent(self) -> int:
        """Bytes from the first element to past the last."""
        steps = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return 0 if 0 in self.shape else steps + self.dtype.itemsize

    def wrong_shape(self, expected: object) -> ValueError:
        return ValueError(f"{self.name} has shape {self.shape}; expected {expected}.")

    def expect_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise self.wrong_shape(shape)

    def expect_dtype(self, dtypes: Collection[torch.dtype], why: str = "") -> None:
        if self.dtype not in dtypes:
            raise TypeError(f"{self.name} has dtype {self.dtype}; expected {either(dtypes)}{why}.")

    def expect_beside(self, other: "Facts") -> None:
        if self.device != other.device:
            raise ValueError(
                f"{self.name} is on device {self.device}, but {other.name} is on {other.device}. "
                "Put them on one device."
            )

    def expect_dense_rows(self) -> None:
        if 0 not in self.shape and self.shape[-1] > 1 and self.strides[-1] != self.dtype.itemsize:
            raise ValueError(
                f"{self.name} has stride {self.strides[-1] // self.dtype.itemsize} on its last axis; "
                "expected 1. Call .contiguous() on it."
            )

    def expect_writable(self) -> None:
        """No two elements may share an address."""
        reach = self.dtype.itemsize
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach and 0 not in self.shape:
                raise ValueError(f"{self.name} is written to, but its strides make elements overlap.")
            reach += stride * (size - 1)

    def expect_at_most(self, count: int, what: str) -> None:
        if count > MAX_COUNT:
            raise ValueError(f"{self.name} has {count:,} {what}; the limit is {MAX_COUNT:,}.")


def overlap(tensors: Sequence[torch.Tensor | None], extents: Sequence[int]) -> bool:
    """Whether the first tensor's range of addresses meets another's. One that is None has an extent of 0."""
    begin = tensors[0].data_ptr()  # type: ignore[union-attr]
    for i in range(1, len(tensors)):
        if extents[i] and -extents[0] < begin - tensors[i].data_ptr() < extents[i]:  # type: ignore[union-attr]
            return extents[0] > 0
    return False


def misaligned(*tensors: Facts | None) -> str | None:
    """Why a kernel's widest accesses cannot reach the rows of these tensors, or None."""
    for facts in tensors:
        if facts and not facts.aligned:
            return (
                f"every row of {facts.name} must start on a multiple of {ALIGNMENT} bytes, but it starts "
                f"{facts.skew} past one and has strides of {facts.strides} bytes"
            )
    return None
