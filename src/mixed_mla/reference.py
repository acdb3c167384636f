"""The operation in float64, on the dequantized cache: what every back end is judged against."""

import torch
from torch import Tensor

from .cache import KVCache
from .data.host import read, requests
from .formats import LATENT
from .layouts import Layout
from .runtime.checks import Values, unpair
from .runtime.inspection import examine

__all__ = ["attend", "decode"]


def attend(
    q: Tensor, keys: Tensor, softmax_scale: float, causal: bool = True, *, latent: int = LATENT
) -> tuple[Tensor, Tensor]:
    """One request: `[q_len, heads, width]` over `[length, width]`, whose first `latent` are the values.

    Returns `(out, lse)`.
    """
    scores = softmax_scale * q.double() @ keys.double().T
    if causal:
        visible = torch.ones(len(q), len(keys), dtype=torch.bool, device=q.device).tril(len(keys) - len(q))
        scores.masked_fill_(~visible[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill_(lse.isneginf()[..., None], 0)
    return weights @ keys[:, :latent].double(), lse


def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = True,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`mixed_mla.decode` in float64, on the inputs' device. Returns `(out, lse)`; a bad value is an error."""
    examine(q, cache, layout, softmax_scale=softmax_scale, q_indptr=q_indptr, q_scale=q_scale, causal=causal)
    latent = cache._pool.widths.latent
    q = torch.cat([part.double() for part in unpair("q", q) if part is not None], -1)
    if q_scale is not None:
        q = q * q_scale.double()
    out, lse = q.new_zeros(*q.shape[:-1], latent), q.new_full(q.shape[:-1], -torch.inf)
    for request in requests(q, q_indptr, cache, layout):
        keys = read(cache, request.slots(0, request.length), torch.float64)
        out[request.rows], lse[request.rows] = attend(
            q[request.rows], keys, softmax_scale, causal, latent=latent
        )
    return out, lse
