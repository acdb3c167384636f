"""Keeps values within the range of the formats that have no scale for each token: fp8 and fp16.

In fp8, the latent and the rotary part of each sequence have a power of two for a scale, which grows when a
token needs it. No sequence depends on another. The kernel sees a scale of 1, and the query and the output
make up for it.

A token that is still out of range is *lost*: it is stored as zeros, and it is an error for a query to see it.
In fp8 that is only ever padding, which has no say in the scale.
"""

import torch
from torch import Tensor
from torch.library import custom_op

from ... import api
from ...cache import KVCache
from ...formats import FORMATS
from .step import Step

LIMITS = {name: torch.finfo(FORMATS[name].dtypes[0]).max for name in ("fp8", "fp8_fnuz", "fp16")}
HEADROOM = 4  # a new scale fits so many times the largest value yet, so that it seldom grows again
FIRST_SCALE = 2.0**-64
OVERFLOW = "A {} is beyond the range of format 'fp16', which ends at 65,504. Use format 'bf16'."
UNMASKED = (
    "attention_mask shows a token that was padding when it was cached, and too large for its sequence's fp8 "
    "scale. Keep it hidden, or use format 'fp8_block'."
)


def _without_infinities(values: Tensor) -> Tensor:
    """As NaN they spoil their request, as they do in the stock model. fp8 would saturate them."""
    return values.nan_to_num(torch.nan, torch.nan, torch.nan)


def _seen_though_lost(lost: Tensor, seen: Tensor | None, read: int) -> Tensor:
    return lost[:, :read] if seen is None else lost[:, :read] & seen[:, :read]


def _grow(kv: KVCache, scales: Tensor, tokens: Tensor, length: int) -> None:
    limit, sizes = LIMITS[kv.format], tokens.abs().nan_to_num_(0).amax(1, keepdim=True).float()
    parts = sizes.split(kv.latent, 2)  # the rotary one, if there is any, is the narrower
    peaks = torch.cat([x.amax(2, keepdim=True).expand_as(x) for x in parts], 2)
    wanted = (peaks / limit * HEADROOM).log2().ceil().exp2()
    grown = torch.where(peaks / scales > limit, wanted, scales).to(scales.dtype)
    if length and len(rows := (grown != scales).any(2).nonzero()[:, 0]):
        slots = rows[:, None] * kv.data.shape[1] + torch.arange(length, device=rows.device)
        api.append(kv, api.dequantize(kv, slots) * (scales / grown)[rows], slots)
    scales.copy_(grown)


def _fit(
    format: str,
    data: Tensor,
    scales: Tensor | None,
    lost: Tensor,
    tokens: Tensor,
    seen: Tensor | None,
    length: int,
    read: int,
    latent: int,
) -> Tensor:
    if scales is not None:
        one = torch.ones(1, dtype=torch.float32, device=data.device)
        kv = KVCache(data, format, scales=one, latent=latent)
        _grow(kv, scales, tokens if seen is None else tokens.where(seen[:, length:, None], 0), length)
        tokens = tokens / scales
    beyond = (tokens.abs() > LIMITS[format]).any(2)
    lost[:, length : length + tokens.shape[1]] = beyond
    if _seen_though_lost(lost, seen, read).any():
        raise ValueError(OVERFLOW.format("latent") if scales is None else UNMASKED)
    return tokens.masked_fill(beyond[..., None], 0)


def _check_query(q: Tensor) -> Tensor:
    if (q.abs() > LIMITS["fp16"]).any():
        raise ValueError(OVERFLOW.format("query"))
    return q.to(torch.float16, copy=True)


# As operators, they can read values in the middle of a compiled graph.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_fit_op = custom_op("mixed_mla::transformers_fit", _fit, mutates_args=("data", "scales", "lost"), tags=_TAGS)
_fit_op.register_fake(lambda _, data, scales, lost, tokens, *rest: tokens / (1 if scales is None else scales))
_check_query_op = custom_op("mixed_mla::transformers_check_query", _check_query, mutates_args=(), tags=_TAGS)
_check_query_op.register_fake(lambda q: torch.empty_like(q, dtype=torch.float16))


def fit(
    kv: KVCache, scales: Tensor | None, lost: Tensor, tokens: Tensor, length: int, read: int, step: Step
) -> Tensor:
    """The values to encode after `length` tokens. Changes the cache, its `scales` and `lost` to suit.

    Args:
        scales: `[batch, 1, width]`, for fp8.
        lost: `[batch, room]`.
        read: how many tokens this step will read from the cache.
    """
    tokens, seen = _without_infinities(tokens), step.seen(length + tokens.shape[1], tokens.device)
    if not step.defers():
        run = _fit_op if torch.compiler.is_compiling() else _fit
        return run(kv.format, kv.data.view(torch.uint8), scales, lost, tokens, seen, length, read, kv.latent)
    values = tokens if scales is None else tokens / scales
    step.watch(values.abs() > LIMITS[kv.format])
    step.watch(_seen_though_lost(lost, seen, read))
    return values


def fp16_query(q: Tensor, step: Step) -> Tensor:
    q = _without_infinities(q)
    if not step.defers():
        return (_check_query_op if torch.compiler.is_compiling() else _check_query)(q)
    step.watch(q.abs() > LIMITS["fp16"])
    return q.half()
