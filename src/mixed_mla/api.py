"""The public functions that compute."""

import math
import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import formats
from .backends.contract import Call, Extra
from .cache import KVCache, allocate, pool_of
from .data.facts import MAX_COUNT, either
from .layouts import Layout
from .runtime import eager
from .runtime.checks import FLOATS, New, Values, checked_extra, checked_new, checked_scale, unpair
from .runtime.ops import compiled, flat_cache, flatten


@overload
def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
    q_indptr: Tensor | None = ...,
    q_scale: Tensor | None = ...,
    sinks: Tensor | None = ...,
    lse_without_sinks: bool = ...,
    mask: Tensor | None = ...,
    extra: Extra | None = ...,
    new: New | None = ...,
    batch_invariant: bool = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
    q_indptr: Tensor | None = ...,
    q_scale: Tensor | None = ...,
    sinks: Tensor | None = ...,
    lse_without_sinks: bool = ...,
    mask: Tensor | None = ...,
    extra: Extra | None = ...,
    new: New | None = ...,
    batch_invariant: bool = ...,
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = ...,
    out: Tensor | None = ...,
    return_lse: bool,
    q_indptr: Tensor | None = ...,
    q_scale: Tensor | None = ...,
    sinks: Tensor | None = ...,
    lse_without_sinks: bool = ...,
    mask: Tensor | None = ...,
    extra: Extra | None = ...,
    new: New | None = ...,
    batch_invariant: bool = ...,
    backend: str | None = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = True,
    out: Tensor | None = None,
    return_lse: bool = False,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    lse_without_sinks: bool = False,
    mask: Tensor | None = None,
    extra: Extra | None = None,
    new: New | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each request and head, `softmax(softmax_scale * q @ K.T) @ K[:, :512]` over its cached tokens `K`.

    The widths are the cache's; these are those of a token of 512 latent and 64 rotary values.
    No value is read from the device, so a call can be captured in a CUDA graph. A row that sees no token
    gives 0, and an LSE of -inf. A request with a bad length or page gives NaN; `validate` says why.

    Args:
        q: `[batch, heads, 576]` or `[batch, q_len, heads, 576]`, or a (latent, rotary) pair of such tensors,
            512 and 64 wide. Outer strides are free.
        cache: the encoded tokens.
        layout: where each request's tokens are.
        softmax_scale: the model's own. It is rarely `1 / sqrt(576)`, so there is no default.
        causal: query `i` of `q_len` sees the first `length - q_len + i + 1` tokens.
        out: where to write the result, which has q's shape with 512 in place of 576. If it lies among
            the addresses of q or the cache, it is written through a copy.
        return_lse: also return each row's log-sum-exp of the scaled scores, in float32 and base e.
        q_indptr: `[batch + 1]`, for a packed `[tokens, heads, 576]` q: request `b` has the queries from
            `q_indptr[b]` up to `q_indptr[b + 1]`. Rows of no request are not written.
        q_scale: one float32 that multiplies an fp8 q.
        sinks: float32 `[heads]`: each is the unscaled score of one more token, whose value is 0. The LSE
            includes it, so give them to just one of the parts that `merge` joins.
        lse_without_sinks: the LSE is that of the tokens alone, as FlashMLA's is. Do not `merge` by it.
        mask: bool `[batch, q_len, q_len]`, in place of `causal`: which of the last `q_len` tokens each query
            sees. It sees all before them.
        extra: a second `(cache, layout)` of the same widths, in any format. Its tokens join the softmax, and
            every query sees them.
        new: `(kv, slots)`, to `append` to `cache` first. The bits are those of the two calls, and the checks
            of both come before either. `layout` must already count the new tokens.
        batch_invariant: give a request the same bits whatever else is in the batch.
        backend: by default, the fastest that accepts the call; see `explain`.
    """
    q, q_rope = (q, None) if type(q) is Tensor else unpair("q", q)
    if type(softmax_scale) is not float:
        softmax_scale = checked_scale(softmax_scale)
    if (q.requires_grad or (q_rope is not None and q_rope.requires_grad)) and torch.is_grad_enabled():
        raise ValueError("q requires a gradient, and decode has none. Call it under torch.no_grad().")
    if sinks is not None and isinstance(sinks, Tensor) and sinks.requires_grad and torch.is_grad_enabled():
        raise ValueError("sinks requires a gradient, and decode has none. Call it under torch.no_grad().")
    call = Call(  # by position: keywords would cost a tenth of the host's time
        q,
        q_rope,
        q_indptr,
        q_scale,
        cache,
        layout,
        softmax_scale,
        causal,
        batch_invariant,
        backend,
        return_lse,
        sinks,
        mask,
        None if extra is None else checked_extra(extra),
        lse_without_sinks,
        out,
    )
    if not is_compiling():
        eager.decode(call, None if new is None else checked_new(new))
    elif new is not None:
        result, call.lse = compiled.decode_new(out, *checked_new(new), *flatten(call, writes=True))
        call.out = result if out is None else out
    elif out is None:
        call.out, call.lse = compiled.decode(*flatten(call))
    else:
        call.lse = compiled.decode_into(out, *flatten(call))
    return (call.out, call.lse) if return_lse else call.out  # type: ignore[return-value]


def _write(cache: KVCache, kv: Values, slots: Tensor | None, backend: str | None) -> None:
    latent, rotary = (kv, None) if type(kv) is Tensor else unpair("kv", kv)
    if is_compiling():
        compiled.append(*flat_cache(cache), latent, rotary, slots, backend)
    else:
        eager.append(cache, latent, rotary, slots, backend)


def _fitted(format: str, latent: int | None, kv: Tensor, kv_rope: Tensor | None) -> formats.Format:
    """The format at kv's widths."""
    if kv.ndim == 0 or (kv_rope is not None and kv_rope.ndim == 0):
        raise ValueError("kv has no axes; expected [..., width].")
    first = operator.index(kv.shape[-1])
    total = first if kv_rope is None else first + operator.index(kv_rope.shape[-1])
    if latent is None:
        latent = formats.LATENT if kv_rope is None else first
    else:
        formats.check_latent(format, latent)
    if (formats.find(format).name, latent, total - latent) not in formats.SIZED:
        held = either([f"{x.latent} + {x.rotary}" for x in formats.FORMATS[format].holds])
        raise ValueError(
            f"kv has {total} values a token, and latent is {latent}. Format {format!r} holds latent + rotary "
            f"values of {held}."
        )
    return formats.SIZED[format, latent, total - latent]


def quantize(
    kv: Values,
    format: str,
    *,
    scale: float | Tensor | None = None,
    latent: int | None = None,
    backend: str | None = None,
) -> KVCache:
    """A new cache that holds `kv`: `[..., width]` in bf16, fp16 or float32, or a (latent, rotary) pair.

    The fp8 formats divide by `scale`. By default that is the one which just fits kv's largest finite value.
    `latent` is as in `KVCache`: by default 512, or the width of the first of a pair.
    """
    values, rotary = unpair("kv", kv)
    encoding = _fitted(format, latent, values, rotary)
    if (tokens := math.prod(values.shape[:-1])) > MAX_COUNT:
        raise ValueError(f"kv has {tokens:,} tokens; the limit is {MAX_COUNT:,}.")
    if scale is None and encoding.one_scale:
        peak = values.new_zeros(1, dtype=torch.float32)
        for part in values, rotary:
            if part is not None and part.numel() and part.dtype in FLOATS:
                peak = peak.maximum(part.detach().abs().nan_to_num_(0, 0).amax().to(peak))
        scale = encoding.scale_for(peak)
    cache = allocate(tuple(values.shape[:-1]), encoding, scale, values.device)
    _write(cache, kv, None, backend)
    return cache


def append(cache: KVCache, kv: Values, slots: Tensor, *, backend: str | None = None) -> None:
    """Encode the tokens `kv`, `[..., width]` or a (latent, rotary) pair, into `slots` of the cache.

    A slot is `page * page_size + offset`; -1 is padding, and no other may come twice. fp8 values saturate at
    the cache's scale. A slot outside the cache raises an error on a CPU, and is skipped on a GPU.
    `kv` may be a view of the cache: it is then copied first.
    Inductor cannot write to `float8_e8m0fnu`: to compile this call, give the cache such scales as `uint8`.
    """
    if slots is None:
        raise TypeError("slots is None; expected a torch.Tensor.")
    _write(cache, kv, slots, backend)


def dequantize(
    cache: KVCache,
    slots: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """The values of `slots`, or of the whole cache, as `[..., width]`.

    Slot -1 gives zeros, and any other outside the cache NaN. `dtype` is bf16, fp16 or float32; by default
    bf16, or fp16 for a cache in that format.
    """
    if not is_compiling():
        pool_of(cache)
    dtype = dtype or formats.FORMATS[cache.format].queries[0]
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected {either(FLOATS)}.")
    if is_compiling():
        return compiled.dequantize(*flat_cache(cache), slots, dtype, backend)
    return eager.dequantize(cache, slots, dtype, backend)


def _stacked(name: str, parts: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(parts, Tensor):
        return parts
    if not isinstance(parts, Sequence) or not parts or not all(isinstance(x, Tensor) for x in parts):
        raise TypeError(f"{name} must be a tensor, or a sequence of one or more.")
    first = parts[0]
    if any((x.shape, x.dtype, x.device) != (first.shape, first.dtype, first.device) for x in parts):
        raise ValueError(f"The tensors in {name} differ in shape, dtype or device.")
    return torch.stack(list(parts))


def merge(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Combine the `(out, lse)` of attention over disjoint sets of tokens into that over their union.

    The parts come as sequences, or stacked on the first axis. One whose LSE is infinite is empty, and is
    not read: `decode` gives such a part -inf, and FlashMLA +inf.
    """
    run = compiled.merge if is_compiling() else eager.merge
    return run(_stacked("outs", outs), _stacked("lses", lses), backend)
