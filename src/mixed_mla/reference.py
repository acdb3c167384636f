"""The operation in float64, on the dequantized cache: what every back end is judged against."""

from typing import Any

import torch
from torch import Tensor

from .backends.contract import LARGEST_SINK, Extra
from .cache import KVCache
from .data.host import read, requests
from .formats import LATENT
from .layouts import Layout
from .runtime.checks import Values, unpair
from .runtime.inspection import examine

__all__ = ["attend", "decode"]


def attend(
    q: Tensor,
    keys: Tensor,
    softmax_scale: float,
    causal: bool = True,
    *,
    latent: int = LATENT,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One request: `[q_len, heads, width]` over `[length, width]`, whose first `latent` are the values.

    `mask` is `[q_len, q_len]`. Returns `(out, lse)`.
    """
    visible = torch.ones(len(q), len(keys), dtype=torch.bool, device=q.device)
    if mask is not None:
        drafts = min(len(q), len(keys))
        visible[:, len(keys) - drafts :] = mask[:, len(q) - drafts :]
    elif causal:
        visible = visible.tril(len(keys) - len(q))
    keys = keys.double()
    scores = (softmax_scale * q.double() @ keys.T).masked_fill_(~visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.clamp(max=LARGEST_SINK).double()[:, None].expand(len(q), -1, 1)], -1
        )
        keys = torch.cat([keys, keys.new_zeros(1, keys.shape[1])])
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill_(lse.isneginf()[..., None], 0)
    return weights @ keys[:, :latent], lse


def joined(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` over two disjoint sets of tokens, from that over each."""
    lses = torch.stack([first[1], second[1]])
    shares = lses.softmax(0).masked_fill_(lses.isneginf(), 0)[..., None]
    return shares[0] * first[0] + shares[1] * second[0], lses.logsumexp(0)


def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = True,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    extra: Extra | None = None,
) -> tuple[Tensor, Tensor]:
    """`mixed_mla.decode` in float64, on the inputs' device. Returns `(out, lse)`; a bad value is an error."""
    options: dict[str, Any] = {
        "q_indptr": q_indptr,
        "q_scale": q_scale,
        "sinks": sinks,
        "mask": mask,
        "extra": extra,
    }
    examine(q, cache, layout, softmax_scale=softmax_scale, causal=causal, **options)
    latent = cache._pool.widths.latent
    q = torch.cat([part.double() for part in unpair("q", q) if part is not None], -1)
    if q_scale is not None:
        q = q * q_scale.double()
    out, lse = q.new_zeros(*q.shape[:-1], latent), q.new_full(q.shape[:-1], -torch.inf)
    for request in requests(q, q_indptr, cache, layout):
        keys = read(cache, request.slots(0, request.length), torch.float64)
        own = None if mask is None else mask[request.number]
        out[request.rows], lse[request.rows] = attend(
            q[request.rows], keys, softmax_scale, causal, latent=latent, sinks=sinks, mask=own
        )
    if extra is None:
        return out, lse
    # The two layouts may group the queries differently, so each cache is taken alone.
    for request in requests(q, q_indptr, *extra):
        rows, keys = request.rows, read(extra[0], request.slots(0, request.length), torch.float64)
        more = attend(q[rows], keys, softmax_scale, False, latent=latent)
        out[rows], lse[rows] = joined((out[rows], lse[rows]), more)
    return out, lse
