"""The leaderboard's entry point, as `mixed-mla export` writes it."""

from functools import cache
from typing import Any

import torch

from .arguments import IndexStrides, RowStrides, Sizes, SlotStrides
from .jit import Launch, describe
from .plan import divide, launcher
from .shapes import BITS, Shape

FORMAT = "fp8"  # which of the task's caches to read: "bf16", "fp8" or "mxfp4"

CACHE_TYPES = {
    "bf16": (torch.bfloat16,),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "mxfp4": (torch.uint8, torch.float4_e2m1fn_x2),
}


@cache
def prepare(
    format: str, queries: int, heads: int, batch: int, slots: int, scale_stride: int, device: torch.device
) -> Launch:
    """Keyed on shapes alone. The kernels read the lengths at each call."""
    shape = Shape(describe(device)[0], format)
    tokens, bounds = SlotStrides(0, 72 * BITS[format]), IndexStrides(4, 0, 4)
    q, out = (RowStrides(0, heads * size, size) for size in (2 * 576, 2 * 512))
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


def custom_kernel(data: tuple[Any, ...]) -> torch.Tensor:
    q, kv_data, qo_indptr, kv_indptr, config = data
    values, scales = (kv_data[FORMAT], None) if FORMAT == "bf16" else kv_data[FORMAT]
    batch, slots = len(kv_indptr) - 1, len(values)
    expect("q", q, (len(q), config["num_heads"], 576), torch.bfloat16)
    expect(
        f"kv_data[{FORMAT!r}]", values, (slots, 1, 288 if FORMAT == "mxfp4" else 576), *CACHE_TYPES[FORMAT]
    )
    expect("qo_indptr", qo_indptr, (batch + 1,), torch.int32)
    expect("kv_indptr", kv_indptr, (batch + 1,), torch.int32)
    if FORMAT == "fp8":
        expect("the fp8 scale", scales.reshape(-1), (1,), torch.float32)  # type: ignore[union-attr]
    elif scales is not None and (scales[:slots, :18].shape != (slots, 18) or scales.stride(1) != 1):
        raise ValueError(f"The MXFP4 scales must be {slots} or more rows of 18 or more adjacent bytes.")
    elif scales is not None and 36 <= scales.shape[1] <= 40:
        raise ValueError(f"The MXFP4 scales have {scales.shape[1]} columns; expected one for each 32 values.")
    if any(x is not None and x.device != q.device for x in (values, scales, qo_indptr, kv_indptr)):
        raise ValueError(f"Every tensor must be on q's device, {q.device}.")

    out = q.new_empty(*q.shape[:2], 512)
    if batch and len(q):
        format = "fp8_fnuz" if values.dtype == torch.float8_e4m3fnuz else FORMAT
        stride = scales.stride(0) if scales is not None and FORMAT == "mxfp4" else 0
        prepare(format, len(q), q.shape[1], batch, slots, stride, q.device)(
            config["sm_scale"],
            indptr=kv_indptr.data_ptr(),
            q_indptr=qo_indptr.data_ptr(),
            data=values.data_ptr(),
            rope=values.data_ptr() + 64 * BITS[format],
            scales=0 if scales is None else scales.data_ptr(),
            q=q.data_ptr(),
            q_rope=q.data_ptr() + 2 * 512,
            out=out.data_ptr(),
        )
    return out
