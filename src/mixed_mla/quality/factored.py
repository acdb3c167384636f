"""A stand-in for an MLA model: an ordinary one whose keys and values together fit a 576-wide token.

The rotary part is the first KV head's key. The latent part is every value, then the other keys, then zeros.
Each query head is zero but against its own key, so attention is exact until the token is quantized.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..formats import LATENT, ROTARY
from ..integrations.transformers.adoption import Form
from ..integrations.transformers.latents import Latents
from ..integrations.transformers.step import Step

FAMILIES = ("llama", "qwen2")  # whose attention is plain and causal


def obstacle(config: Any) -> str | None:
    if config.model_type not in FAMILIES or getattr(config, "sliding_window", None):
        return (
            f"it is a {config.model_type} model, with no latents, and not a Llama or Qwen2 without a window"
        )
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if width > ROTARY or (2 * config.num_key_value_heads - 1) * width > LATENT:
        return f"it has no latents, and {config.num_key_value_heads} KV heads of {width} do not fit one token"
    return None


def enable(model: Any, form: Form) -> None:
    """The model's own cache still grows, but only its newest tokens are read from it."""
    layers: dict[int, Latents] = defaultdict(lambda: Latents(*form))

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any
    ) -> tuple[Tensor, None]:
        (_batch, heads, count, width), kv_heads = q.shape, k.shape[1]
        layer, step, is_prompt = layers[module.layer_idx], Step(), count == k.shape[2]
        if is_prompt:
            layer.clear()
        values, keys = (x[:, :, -count:].transpose(1, 2).flatten(2) for x in (v, k))
        layer.append(torch.cat([values, keys[..., width:]], -1), keys[..., :width], step)
        if is_prompt:
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
            return out.transpose(1, 2), None
        own = (
            torch.eye(kv_heads).repeat_interleave(heads // kv_heads, 0)[..., None].to(q)
        )  # [heads, kv_heads, 1]
        spread = (q.transpose(1, 2)[:, :, :, None] * own).flatten(3)
        q_latent = torch.cat([torch.zeros_like(spread), spread[..., width:]], -1)
        mixed = layer.attend(q_latent, spread[..., :width], scaling, step)[..., : kv_heads * width]
        return (mixed.unflatten(-1, (kv_heads, width)) * own).sum(3), None

    AttentionInterface.register("mixed_mla_factored", attend)
    model.set_attn_implementation("mixed_mla_factored")
