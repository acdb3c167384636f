"""Hugging Face's DeepSeek-V2 and V3 models over a cache in our formats. Needs `mixed-mla[transformers]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

try:
    from transformers import DynamicCache, DynamicLayer
except ImportError as error:
    raise ImportError(
        "This needs transformers 5.17 or later: pip install 'mixed-mla[transformers]'"
    ) from error

from ... import formats
from . import attention
from .cache import CACHE_NAMES, LatentLayer, Step, cache_name, parameters_of

__all__ = ["disable", "enable"]

UNDO = "_mixed_mla_undo"  # an attribute of the model, so that a deep copy has its own


def _adopt(cache: Any, new_layer: Callable[[], LatentLayer]) -> None:
    """Gives our layers to the empty cache that `generate` makes."""
    if not cache.offloading and cache.layers and all(isinstance(x, LatentLayer) for x in cache.layers):
        return
    if cache.offloading or any(type(x) is not DynamicLayer or x.get_seq_length() for x in cache.layers):
        raise ValueError(
            "The cache (past_key_values) must be None, an empty DynamicCache, or one filled after enable(). "
            "Leave cache_implementation unset."
        )
    cache.layers, cache.layer_class_to_replicate = [new_layer() for _ in cache.layers], new_layer


def _before_forward(
    new_layer: Callable[[], LatentLayer],
    parameters: list[str],
    body: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs = dict(zip(parameters, args, strict=False)) | kwargs
    name = next((name for name in CACHE_NAMES if name in kwargs), None) or cache_name(parameters)
    cache, wanted = kwargs.get(name), kwargs.get("use_cache")
    if cache is None and (body.config.use_cache if wanted is None else wanted):
        cache = DynamicCache(config=body.config)
    if cache is None:
        return (), kwargs
    _adopt(cache, new_layer)
    if cache.get_seq_length() and kwargs.get("output_attentions", body.config.output_attentions):
        raise ValueError("output_attentions is not supported: decode never forms the weights.")
    return (), kwargs | {name: cache, "mixed_mla_step": Step(kwargs.get("attention_mask"), cache)}


def enable(model: Any, format: str = "bf16", *, rotate: bool | None = None) -> Any:
    """Makes the model cache its latents in `format`, and decode from them with absorbed projections.

    The weights stay as they are, and prompts take the model's own attention. Returns the model.

    Args:
        rotate: mix each 64 values by a Hadamard matrix before they are quantized, which spreads outliers.
            By default, for MXFP4 alone.
    """
    encoding = formats.find(format)
    if rotate not in (None, True, False):
        raise TypeError(f"rotate is {rotate!r}; expected True, False or None.")
    modules = attention.find(model) if isinstance(model, torch.nn.Module) else []
    if not modules:
        raise TypeError(
            f"model is a {type(model).__name__}; expected a DeepSeek-V2 or V3 model of transformers."
        )
    for module in modules:
        attention.check(module)

    parameters = parameters_of(model)
    cache_name(parameters)

    disable(model)
    new_layer = partial(LatentLayer, encoding.name, format == "mxfp4" if rotate is None else rotate)
    before = partial(_before_forward, new_layer, parameters)
    hook = model.base_model.register_forward_pre_hook(before, with_kwargs=True)
    setattr(model, UNDO, (hook, [(module, module.forward) for module in modules]))
    for module in modules:
        module.forward = partial(attention.forward, module, module.forward)
    return model


def disable(model: Any) -> None:
    """Undoes `enable`."""
    if UNDO in vars(model):
        hook, forwards = vars(model).pop(UNDO)
        hook.remove()
        for module, forward in forwards:
            module.forward = forward
