"""The leaderboard's task: its checks, and its arguments as a kernel takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .arguments import IndexStrides, RowStrides, Sizes, SlotStrides
from .jit import Launch

TASK_LATENT, TASK_ROTARY = 512, 64
TASK_WIDTH = TASK_LATENT + TASK_ROTARY
TASK_BLOCK = 32  # MXFP4 values that share a scale
TASK_BITS = {"bf16": 16, "fp8": 8, "mxfp4": 4}
# The dtypes that each of its caches may have, and the format that they mean. One cache's are of one size.
TASK_CACHES = {
    "bf16": {torch.bfloat16: "bf16"},
    "fp8": {torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8_fnuz"},
    "mxfp4": {torch.uint8: "mxfp4", torch.float4_e2m1fn_x2: "mxfp4"},
}


class TaskShape(NamedTuple):
    """All that a launch is kept by. The kernels read the lengths at each call."""

    format: str
    batch: int
    queries: int
    heads: int
    slots: int
    token_stride: int
    scale_stride: int
    device: torch.device

    def sizes(self, division: dict[str, Any]) -> Sizes:
        tokens, bounds = SlotStrides(0, self.token_stride), IndexStrides(4, 0, 4)
        q, out = (RowStrides(0, self.heads * size, size) for size in (2 * TASK_WIDTH, 2 * TASK_LATENT))
        return Sizes(
            **division, q_len=0, slots=self.slots, pages=self.slots, indptr=bounds, q_indptr=bounds,
            data=tokens, rope=tokens, scales=SlotStrides(0, self.scale_stride), q=q, q_rope=q, out=out,
        )  # fmt: skip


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


def solve(data: tuple[Any, ...], cache: str, prepare: Callable[[TaskShape], Launch]) -> torch.Tensor:
    q, kv_data, qo_indptr, kv_indptr, config = data
    flavours, bits = TASK_CACHES[cache], TASK_BITS[cache]
    scales: Any
    values, scales = (kv_data[cache], None) if cache == "bf16" else kv_data[cache]
    batch, slots, token_bytes = len(kv_indptr) - 1, len(values), TASK_WIDTH * bits // 8
    expect("q", q, (len(q), config["num_heads"], TASK_WIDTH), torch.bfloat16)
    expect(f"kv_data[{cache!r}]", values, (slots, 1, token_bytes // next(iter(flavours)).itemsize), *flavours)
    expect("qo_indptr", qo_indptr, (batch + 1,), torch.int32)
    expect("kv_indptr", kv_indptr, (batch + 1,), torch.int32)
    if cache == "fp8":
        expect("the fp8 scale", scales.reshape(-1), (1,), torch.float32)
    if cache == "mxfp4":
        expect_block_scales(scales, slots, TASK_BLOCK)
    if any(x is not None and x.device != q.device for x in (values, scales, qo_indptr, kv_indptr)):
        raise ValueError(f"Every tensor must be on q's device, {q.device}.")

    out = q.new_empty(*q.shape[:2], TASK_LATENT)
    if batch and len(q):
        strides = token_bytes, scales.stride(0) if cache == "mxfp4" else 0
        prepare(TaskShape(flavours[values.dtype], batch, len(q), q.shape[1], slots, *strides, q.device))(
            config["sm_scale"],
            indptr=kv_indptr.data_ptr(),
            q_indptr=qo_indptr.data_ptr(),
            data=values.data_ptr(),
            rope=values.data_ptr() + TASK_LATENT * bits // 8,
            scales=0 if scales is None else scales.data_ptr(),
            q=q.data_ptr(),
            q_rope=q.data_ptr() + TASK_LATENT * q.itemsize,
            out=out.data_ptr(),
        )
    return out
