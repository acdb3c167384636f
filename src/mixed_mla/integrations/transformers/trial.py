"""Tries absorption against a family's own expansion and attention, which decode does not run."""

from typing import Any

import torch
from torch import Tensor

from . import checks, projection, stock
from .picks import is_indexed, slots_of
from .stand_in import StandIn

HEADS, TOKENS, SCALE = 2, 5, 0.05
PICKS = [[[3, -1, 0, 4]]]  # for a top-k family's one query
TOLERANCE = 1e-5  # eager attention takes its softmax in float32


class _Linear:
    bias = None

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


def check(module: Any) -> None:
    """With random weights in float64 on the CPU, so that no hook runs and rounding hides nothing."""
    random, plain, rank = torch.Generator().manual_seed(0), module.qk_nope_head_dim, module.kv_lora_rank

    def values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float64, device="cpu")

    def attend(q_latent: Tensor, q_rotary: Tensor) -> Tensor:
        scores = SCALE * (q_latent @ latent.mT + q_rotary @ rotary.mT)[..., seen]
        total = scores.logsumexp(-1, keepdim=True)
        weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None]))).exp()
        return weights @ latent[:, :, seen]

    linear = _Linear(values(HEADS * (plain + module.v_head_dim), rank) / rank**0.5)
    latent, rotary = values(1, 1, TOKENS, rank), values(1, 1, TOKENS, module.qk_rope_head_dim)
    query = values(1, HEADS, 1, plain + module.qk_rope_head_dim)
    sinks = None if checks.sinks_of(module) is None else values(HEADS)
    family, mask, seen = checks.family_of(module), None, torch.arange(TOKENS, device="cpu")
    if is_indexed(module):
        picks, config = (
            torch.tensor(PICKS, device="cpu"),
            StandIn(module.config, _attn_implementation="eager"),
        )
        mask = getattr(family, checks.MASK_OF_PICKS)(config, picks, query, TOKENS)
        seen = (slots := slots_of(picks, TOKENS, TOKENS))[slots >= 0]
    small = StandIn(module, kv_b_proj=linear, num_heads=HEADS, num_key_value_groups=1, sinks=sinks)
    expanded = stock.ancestor(module).expand_kv(small, latent, rotary)
    want, _ = family.eager_attention_forward(small, query, *expanded, mask, scaling=SCALE)
    got = projection.absorbed(module, linear, query, attend)
    if got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm():
        raise ValueError(
            f"{type(module).__name__}, of model type {module.config.model_type!r}, does not attend as decode "
            "would: its expand_kv or its eager attention does more than apply kv_b_proj and a softmax."
        )
