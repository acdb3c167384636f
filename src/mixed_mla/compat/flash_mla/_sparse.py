"""FlashMLA's sparse caches: which token a tensor of bytes holds, and the lists that pick from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import KVCache, Sparse
from ...data.facts import either
from ...formats import LATENT, WIDTH
from .._checks import BLOCK_TOKEN, BYTES, FP8, block_format, expect, holds_fnuz, native_fp8


class Token(NamedTuple):
    size: int  # bytes
    width: int  # values


# By the names that `kv_format` gives them.
TOKENS = {"V32": Token(BLOCK_TOKEN, WIDTH), "V32_NO_ROPE": Token(528, LATENT), "V4": Token(584, LATENT)}
USUAL = {WIDTH: "V32", LATENT: "V4"}  # for each width of q
V41_SIZES = 528, 288


def _kind(name: str, size: int, width: int, kv_format: str | None) -> str:
    if kv_format is not None and kv_format not in TOKENS:
        raise NotImplementedError(f"kv_format is {kv_format!r}; mixed-mla reads {either(TOKENS)}.")
    token = TOKENS[kind := kv_format or USUAL[width]]
    if size != token.size and size in V41_SIZES:
        way_out = " If they are 512 codes and four float32 scales, pass kv_format='V32_NO_ROPE'."
        raise NotImplementedError(
            f"{name} has tokens of {size} bytes, as DeepSeek-V4.1 has, and no mixed-mla kernel reads those."
            + way_out * (size == TOKENS["V32_NO_ROPE"].size)
        )
    if (size, width) != token:
        raise ValueError(
            f"{name} has tokens of {size} bytes and q has {width} values a head; expected {token.size} and "
            f"{token.width} for kv_format {kind!r}."
        )
    return kind


def picked(
    names: tuple[str, str, str],
    k_cache: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    q: Tensor,
    kv_format: str | None,
) -> tuple[KVCache, Sparse]:
    """`names` are those of the three tensors."""
    name, (batch, q_len, _, width) = names[0], q.shape
    expect(name, k_cache, ("pages", "page_size", 1, "bytes"), BYTES + FP8, q.device)
    data, kind = k_cache[:, :, 0], _kind(name, k_cache.shape[3], width, kv_format)
    try:
        if kind != "V4":
            cache = KVCache(data, block_format(data, native_fp8()), latent=LATENT)
        elif holds_fnuz(data, native_fp8()):
            raise NotImplementedError(
                f"{name} holds e4m3fnuz codes, as bytes do on gfx942, and mixed-mla reads DeepSeek-V4's "
                "token as e4m3fn only. If that is what they are, view them as such."
            )
        else:
            cache = KVCache(data, "fp8_v4")
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None
    try:
        if kind == "V32" and isinstance(indices, Tensor):  # an index past the cache is no token, like -1
            indices = torch.where(indices < data.shape[0] * data.shape[1], indices, -1)
        layout = Sparse(indices, lengths)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In {names[1]} and {names[2]}: {error}") from None
    expect(names[1], indices, (batch, "k") if indices.ndim == 2 and q_len == 1 else (batch, q_len, "k"))
    return cache, layout
