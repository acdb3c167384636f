"""An attention module's forward pass for a few new tokens, with `kv_b_proj` absorbed on either side."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import LATENT, ROTARY
from .cache import MAX_QUERIES, Step

CLASSES = ("DeepseekV2Attention", "DeepseekV3Attention")


def find(model: nn.Module) -> list[Any]:
    """Classes of these names from a model's own repository have other internals."""
    ours = (x for x in model.modules() if type(x).__module__.startswith("transformers.models."))
    return [module for module in ours if type(module).__name__ in CLASSES]


def check(module: Any) -> None:
    for name, most in ("kv_lora_rank", LATENT), ("qk_rope_head_dim", ROTARY):
        if (width := getattr(module, name)) > most:
            raise ValueError(f"The model's {name} is {width}; the limit is {most}.")
    projection = module.kv_b_proj
    if type(projection) is not nn.Linear or projection.weight.dtype.itemsize < 2 or projection.weight.is_meta:
        raise ValueError(
            "kv_b_proj must be a plain nn.Linear in memory, to be absorbed. Dequantize it, "
            "merge its adapters, or stop offloading it."
        )


def _embed_positions(module: Any, q: Tensor, k: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
    """By the model's own functions, on `[batch, heads, tokens, width]`."""
    family = sys.modules[type(module).__module__]
    if isinstance(embeddings, Tensor):
        return family.apply_rotary_emb(q, k, embeddings.to(q.device))
    embed = (
        family.apply_rotary_pos_emb_interleave
        if module.config.rope_interleave
        else family.apply_rotary_pos_emb
    )
    return embed(q, k, *embeddings)


def forward(
    module: Any,
    stock: Callable[..., Any],
    hidden_states: Tensor,
    *,
    mixed_mla_step: Step | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    batch, count, _ = hidden_states.shape
    if (
        mixed_mla_step is None
        or count > MAX_QUERIES
        or not mixed_mla_step.cache.get_seq_length(module.layer_idx)
    ):
        return stock(hidden_states, **kwargs)

    if module.q_lora_rank is None:
        q = module.q_proj(hidden_states)
    else:
        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden_states)))
    heads, rank, plain, rotary = (
        module.num_heads,
        module.kv_lora_rank,
        module.qk_nope_head_dim,
        module.qk_rope_head_dim,
    )
    q_plain, q_rotary = q.view(batch, count, heads, -1).split([plain, rotary], -1)
    latent, k_rotary = module.kv_a_proj_with_mqa(hidden_states).split([rank, rotary], -1)
    q_rotary, k_rotary = _embed_positions(
        module, q_rotary.transpose(1, 2), k_rotary[:, None], kwargs["position_embeddings"]
    )

    to_keys, to_values = module.kv_b_proj.weight.view(heads, -1, rank).split([plain, module.v_head_dim], 1)
    layer = mixed_mla_step.cache.layers[module.layer_idx]
    mixed_mla_step.read_mask(layer.length + count)
    layer.append(module.kv_a_layernorm(latent), k_rotary[:, 0], mixed_mla_step)
    q_latent = torch.einsum("bthp,hpr->bthr", q_plain, to_keys)
    mixed = layer.attend(q_latent, q_rotary.transpose(1, 2), module.scaling, mixed_mla_step)
    return module.o_proj(torch.einsum("bthr,hvr->bthv", mixed, to_values).flatten(2)), None
