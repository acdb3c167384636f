"""An attention module's forward pass for a few new tokens, with `kv_b_proj` absorbed on either side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import checks, gradients, patches, stock
from .cache import MAX_QUERIES, LatentLayer
from .step import Step


def _embed_positions(module: Any, q: Tensor, k: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
    """By the model's own functions, on `[batch, heads, tokens, width]`."""
    family = checks.family_of(module)
    if isinstance(embeddings, Tensor):
        return family.apply_rotary_emb(q, k, embeddings.to(q.device))
    embed = (
        family.apply_rotary_pos_emb_interleave
        if module.config.rope_interleave
        else family.apply_rotary_pos_emb
    )
    return embed(q, k, *embeddings)


def _decode(module: Any, hidden_states: Tensor, embeddings: Any, layer: LatentLayer, step: Step) -> Tensor:
    weight, bias = checks.check_module(module)
    if module.q_lora_rank is None:
        q = module.q_proj(hidden_states)
    else:
        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden_states)))
    rank, plain, rotary = module.kv_lora_rank, module.qk_nope_head_dim, module.qk_rope_head_dim
    q_plain, q_rotary = q.unflatten(-1, (-1, plain + rotary)).split([plain, rotary], -1)
    latent, k_rotary = module.kv_a_proj_with_mqa(hidden_states).split([rank, rotary], -1)
    q_rotary, k_rotary = _embed_positions(module, q_rotary.transpose(1, 2), k_rotary[:, None], embeddings)
    layer.append(module.kv_a_layernorm(latent), k_rotary[:, 0], step)

    head = -1, plain + module.v_head_dim
    to_keys, to_values = weight.unflatten(0, head).split([plain, module.v_head_dim], 1)
    q_latent = torch.einsum("bthp,hpr->bthr", q_plain, to_keys)
    mixed = layer.attend(q_latent, q_rotary.transpose(1, 2), module.scaling, step)
    out = torch.einsum("bthr,hvr->bthv", mixed, to_values)
    if bias is not None:  # the keys' part adds the same to each score of a row, which softmax ignores
        out = out + bias.unflatten(0, head)[:, plain:].to(out.dtype)
    return module.o_proj(out.flatten(2))


def _forward(
    parameters: list[str], module: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    given = stock.by_name(parameters, args, kwargs)
    layers = getattr(given["cache"], "layers", ())
    if module.layer_idx >= len(layers) or not isinstance(layer := layers[module.layer_idx], LatentLayer):
        return run(*args, **kwargs)

    layer.take_back()
    hidden_states, step, kind = given["hidden_states"], layer.step or Step(), checks.attention_kind(module)
    batch, count, _ = hidden_states.shape
    causal = bool(module.is_causal if given.get("is_causal") is None else given["is_causal"])
    mask = step.use_mask(given.get("attention_mask"), kind, causal, batch, count, layer.length + count)
    if layer.length:
        gradients.refuse_forward_mode()
    if count > MAX_QUERIES or not layer.length:
        return run(*args, **kwargs)
    checks.check_call(module, kind, given)
    mask.read_padding()
    return _decode(module, hidden_states, given["position_embeddings"], layer, step), None


def patch(module: Any) -> None:
    parameters = stock.parameters_of(stock.ancestor(module, stock.ATTENTIONS))
    patches.apply(module, "forward", partial(_forward, parameters))
