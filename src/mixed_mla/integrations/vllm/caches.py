"""vLLM's cache tensors as ours, with no copy."""

import torch
from torch import Tensor

from ... import KVCache
from ...formats import LATENT, Widths, sized
from ..rotation import ROTATED

Pair = tuple[Tensor, Tensor]

# By the value of --kv-cache-dtype. "auto" is the model's dtype.
FORMATS = {
    "auto": None,
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_block",
    "mxfp4_mla": "mxfp4",
    **ROTATED,
}
ONLY_OURS = ("mxfp4_mla", *ROTATED)  # no kernel of vLLM's reads or writes these
BLOCK_WIDTHS, BLOCK_BYTES = Widths(512, 64), 656  # vLLM plans for no other token in fp8_ds_mla


def _mxfp4_bytes(width: int) -> tuple[int, int]:
    """Of a token's codes, and of its scales."""
    return width // 2, width // 32


def row_width(name: str, width: int) -> int:
    """The last axis of vLLM's tensor, for tokens of `width` values."""
    if FORMATS[name] == "int6":
        return sized("int6", LATENT, width - LATENT).token_bytes
    return {"fp8_block": BLOCK_BYTES, "mxfp4": sum(_mxfp4_bytes(width))}.get(FORMATS[name] or "", width)


def parts(latent: Tensor, rotary: Tensor) -> Tensor | Pair:
    """A rotary part of no values is left out, so that its strides cannot ask for another kernel."""
    return (latent, rotary) if rotary.shape[-1] else latent


def wrap(pages: Tensor, name: str, scale: Tensor, widths: Widths) -> KVCache:
    """Of a layer's `[pages, page_size, width]`. Do not keep it: vLLM frees and replaces that tensor."""
    format = FORMATS[name]
    if format != "mxfp4":
        return KVCache(pages, format, scales=scale if format == "fp8" else None, latent=widths.latent)
    # Rows of 306 bytes would not start on multiples of 16, so a page holds all its codes, then its scales.
    count, size, _ = pages.shape
    codes, scales = pages.view(count, -1).split([size * x for x in _mxfp4_bytes(widths.total)], dim=1)
    return KVCache(
        codes.view(count, size, -1), format, scales=scales.view(count, size, -1), latent=widths.latent
    )


def sample(name: str, widths: Widths, page_size: int, dtype: torch.dtype, device: torch.device) -> KVCache:
    """Two pages in the form that vLLM will allocate for a model of `dtype`."""
    stored = dtype if FORMATS[name] in (None, "bf16", "fp16") else torch.uint8
    pages = torch.empty(2, page_size, row_width(name, widths.total), dtype=stored, device=device)
    return wrap(pages, name, torch.ones((), dtype=torch.float32, device=device), widths)
