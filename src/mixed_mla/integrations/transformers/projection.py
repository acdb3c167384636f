"""`kv_b_proj`, which decode absorbs into the query and the output instead of calling it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...data import torch_private
from . import stock

WAY_OUT = "or call disable(model)."


def _is(layer: Any, module: str, name: str) -> bool:
    return (type(layer).__module__, type(layer).__name__) == (module, name)


def _is_fp8(layer: Any) -> bool:
    """As transformers loads the official V3, R1 and Kimi-K2 checkpoints."""
    return _is(layer, "transformers.integrations.finegrained_fp8", "FP8Linear")


def _is_idle_lora(layer: Any) -> bool:
    """Whether this is PEFT's LoRA, and will do no more than call the layer that it wraps."""
    if not _is(layer, "peft.tuners.lora.layer", "Linear"):
        return False
    if torch_private.has_forward_hooks(layer) or not stock.has_method_of(layer, type(layer), "forward"):
        return False
    if layer.disable_adapters:
        return not layer.merged  # or its next call would change the weight, to unmerge
    return layer.merged or not any(name in layer.lora_A for name in layer.active_adapters)


def linear_of(module: Any) -> Any:
    """The layer whose weight, scales and bias say all that `kv_b_proj` does now."""
    linear = module.kv_b_proj
    if _is_idle_lora(linear):
        linear = linear.base_layer
    if not issubclass(type(linear), nn.Linear):
        name = f"{type(linear).__module__}.{type(linear).__name__}"
        fault = f"is a {name}. Merge its adapters (PEFT's merge_adapter), dequantize it,"
    elif type(weight := linear.weight) not in (Tensor, nn.Parameter):
        fault = f"has a weight of class {type(weight).__name__}. Give it a plain one,"
    elif not weight.is_floating_point() or (weight.dtype.itemsize < 2 and not _is_fp8(linear)):
        fault = f"has a weight in {weight.dtype}. Dequantize it,"
    elif weight.dtype.itemsize < 2 and not linear.weight_scale_inv.is_floating_point():
        fault = "has scales that are integers. Dequantize it,"
    elif weight.is_meta:
        fault = "is offloaded. Keep it in memory,"
    elif not stock.has_method_of(linear, type(linear) if _is_fp8(linear) else nn.Linear, "forward"):
        fault = "has another forward. Restore it,"
    elif torch_private.has_forward_hooks(linear):
        fault = "has a forward hook or pre-hook. Remove it,"
    else:
        return linear
    raise ValueError(
        f"Decode absorbs kv_b_proj without calling it, so it must be a plain nn.Linear or FP8Linear. "
        f"That of layer {module.layer_idx} {fault} {WAY_OUT}"
    )


def weight_of(linear: Any, dtype: torch.dtype) -> Tensor:
    """An fp8 one is widened to `dtype` at each step, since it may have changed."""
    if (weight := linear.weight).dtype.itemsize > 1:
        return weight
    scales = linear.weight_scale_inv.float()
    for axis, size in enumerate(linear.block_size or ()):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scales).to(dtype)


def absorbed(module: Any, linear: Any, query: Tensor, attend: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From `[batch, heads, tokens, width]` to `[batch, tokens, heads, width]`, as an attention function.

    `attend` takes the query's latent and rotary parts, and mixes the latents for each row.
    """
    plain, value_width = module.qk_nope_head_dim, module.v_head_dim
    query, head = query.transpose(1, 2), (-1, plain + value_width)
    to_keys, to_values = weight_of(linear, query.dtype).unflatten(0, head).split([plain, value_width], 1)
    mixed = attend(torch.einsum("bthp,hpr->bthr", query[..., :plain], to_keys), query[..., plain:])
    out = torch.einsum("bthr,hvr->bthv", mixed, to_values)
    if linear.bias is None:
        return out
    # The keys' part of the bias adds the same to each score of a row, which softmax ignores.
    return out + linear.bias.unflatten(0, head)[:, plain:].to(out.dtype)
