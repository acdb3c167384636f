"""The leaderboard's entry point, as `mixed-mla export` writes it."""

from functools import cache
from typing import Any

import torch

from .arguments import IndexStrides, RowStrides, Sizes, SlotStrides
from .elements import BF16
from .formats import TRAITS
from .jit import Launch, describe
from .plan import divide, launcher
from .shapes import Shape
from .traits import Traits

FORMAT = "fp8"  # which of the task's caches to read: "bf16", "fp8" or "mxfp4"

TASK_LATENT, TASK_ROTARY = 512, 64
TASK_WIDTH = TASK_LATENT + TASK_ROTARY
# The dtypes that each of its caches may have, and the format that they mean. One cache's are of one size.
TASK_CACHES = {
    "bf16": {torch.bfloat16: TRAITS["bf16"]},
    "fp8": {torch.float8_e4m3fn: TRAITS["fp8"], torch.float8_e4m3fnuz: TRAITS["fp8_fnuz"]},
    "mxfp4": {torch.uint8: TRAITS["mxfp4"], torch.float4_e2m1fn_x2: TRAITS["mxfp4"]},
}


def bytes_of(values: int, format: Traits) -> int:
    return values * format.element.bits // 8


@cache
def prepare(
    format: Traits, queries: int, heads: int, batch: int, slots: int, scale_stride: int, device: torch.device
) -> Launch:
    """Keyed on shapes alone. The kernels read the lengths at each call."""
    shape = Shape(describe(device)[0], format, TASK_LATENT, TASK_ROTARY, query=BF16, result=BF16)
    tokens, bounds = SlotStrides(0, bytes_of(TASK_WIDTH, format)), IndexStrides(4, 0, 4)
    q, out = (RowStrides(0, heads * size, size) for size in (2 * TASK_WIDTH, 2 * TASK_LATENT))
    sizes = Sizes(
        **divide(shape, batch, queries, heads, device),
        q_len=0, slots=slots, pages=slots, indptr=bounds, q_indptr=bounds,
        data=tokens, rope=tokens, scales=SlotStrides(0, scale_stride), q=q, q_rope=q, out=out,
    )  # fmt: skip
    return launcher(shape, sizes, device)


def expect(name: str, tensor: torch.Tensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}; expected {dtypes[0]} {shape}.")
    if not tensor.is_contiguous() or (tensor.ndim > 1 and tensor.data_ptr() % 16):
        raise ValueError(f"{name} must be contiguous, and start on a multiple of 16 bytes.")


def expect_block_scales(scales: torch.Tensor, slots: int, block: int) -> None:
    count = TASK_WIDTH // block
    if scales[:slots, :count].shape != (slots, count) or scales.stride(1) != 1:
        raise ValueError(f"The MXFP4 scales must be {slots} or more rows of {count} or more adjacent bytes.")
    columns, twice = scales.shape[1], 2 * count
    if twice <= columns <= twice + -twice % 8:  # those of half the block, bare or padded
        raise ValueError(f"The MXFP4 scales have {columns} columns; expected one for each {block} values.")


def custom_kernel(data: tuple[Any, ...]) -> torch.Tensor:
    q, kv_data, qo_indptr, kv_indptr, config = data
    flavours = TASK_CACHES[FORMAT]
    dtype, format = next(iter(flavours.items()))
    scales: Any
    values, scales = kv_data[FORMAT] if format.one_scale or format.block else (kv_data[FORMAT], None)
    batch, slots = len(kv_indptr) - 1, len(values)
    columns = bytes_of(TASK_WIDTH, format) // dtype.itemsize
    expect("q", q, (len(q), config["num_heads"], TASK_WIDTH), torch.bfloat16)
    expect(f"kv_data[{FORMAT!r}]", values, (slots, 1, columns), *flavours)
    expect("qo_indptr", qo_indptr, (batch + 1,), torch.int32)
    expect("kv_indptr", kv_indptr, (batch + 1,), torch.int32)
    if format.one_scale:
        expect("the fp8 scale", scales.reshape(-1), (1,), torch.float32)
    if format.block:
        expect_block_scales(scales, slots, format.block)
    if any(x is not None and x.device != q.device for x in (values, scales, qo_indptr, kv_indptr)):
        raise ValueError(f"Every tensor must be on q's device, {q.device}.")

    out = q.new_empty(*q.shape[:2], TASK_LATENT)
    if batch and len(q):
        stride = scales.stride(0) if format.block else 0
        prepare(flavours[values.dtype], len(q), q.shape[1], batch, slots, stride, q.device)(
            config["sm_scale"],
            indptr=kv_indptr.data_ptr(),
            q_indptr=qo_indptr.data_ptr(),
            data=values.data_ptr(),
            rope=values.data_ptr() + bytes_of(TASK_LATENT, format),
            scales=0 if scales is None else scales.data_ptr(),
            q=q.data_ptr(),
            q_rope=q.data_ptr() + TASK_LATENT * q.itemsize,
            out=out.data_ptr(),
        )
    return out
