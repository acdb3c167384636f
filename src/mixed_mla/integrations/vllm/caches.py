"""vLLM's cache tensors as ours, with no copy."""

import torch
from torch import Tensor

from ... import KVCache

LATENT, ROTARY = 512, 64
WIDTH = LATENT + ROTARY
# By the value of --kv-cache-dtype. "auto" is the model's dtype.
FORMATS = {
    "auto": None,
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_block",
    "mxfp4_mla": "mxfp4",
}
MXFP4_CODES, MXFP4_SCALES = WIDTH // 2, WIDTH // 32  # bytes a token
TOKEN_BYTES = {"fp8": WIDTH, "fp8_block": 656, "mxfp4": MXFP4_CODES + MXFP4_SCALES}


def row_width(name: str) -> int:
    return TOKEN_BYTES.get(FORMATS[name] or "", WIDTH)


def wrap(pages: Tensor, name: str, scale: Tensor) -> KVCache:
    """Of a layer's `[pages, page_size, width]`. Do not keep it: vLLM frees and replaces that tensor."""
    format = FORMATS[name]
    if format != "mxfp4":
        return KVCache(pages, format, scales=scale if format == "fp8" else None)
    # Rows of 306 bytes would not start on multiples of 16, so a page holds all its codes, then its scales.
    count, size, _ = pages.shape
    codes, scales = pages.view(count, -1).split([size * MXFP4_CODES, size * MXFP4_SCALES], dim=1)
    return KVCache(codes.view(count, size, -1), format, scales=scales.view(count, size, -1))


def sample(name: str, page_size: int, dtype: torch.dtype, device: torch.device) -> KVCache:
    """Two pages in the form that vLLM will allocate for a model of `dtype`."""
    stored = torch.uint8 if FORMATS[name] in TOKEN_BYTES else dtype
    pages = torch.empty(2, page_size, row_width(name), dtype=stored, device=device)
    return wrap(pages, name, torch.ones((), dtype=torch.float32, device=device))
