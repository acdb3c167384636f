"""Hugging Face's MLA models over a cache in our formats. Needs `mixed-mla[transformers]`."""

from collections.abc import Callable
from typing import Any

import torch

try:
    from transformers import DynamicLayer  # noqa: F401
except ImportError as error:
    raise ImportError(
        "This needs transformers 5.17 or later: pip install 'mixed-mla[transformers]'"
    ) from error

from ... import formats
from ...data.facts import MAX_LENGTH, either
from . import attention, body, checks, patches, stock, trial
from .adoption import Form

__all__ = ["disable", "enable"]

BATCHING = "init_continuous_batching"  # where `generate_batch` starts. Later, a thread swallows any error
NOT_V4 = (
    " Model type 'deepseek_v4' has no kv_b_proj or expand_kv, and attends to a window and to compressed "
    "tokens that it keeps in cache layers of its own."
)


def _refuse_batching(model: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(map(patches.in_force, stock.bodies(model))):
        raise ValueError(
            "generate_batch, continuous batching and cache_implementation='paged' bring their own cache, "
            "which mixed-mla does not serve. Call generate on a left-padded batch, or disable(model)."
        )
    return run(*args, **kwargs)


def _check_window(window: Any, encoding: formats.Format) -> None:
    if type(window) is not int:
        raise TypeError(f"window is {window!r}; expected an int, or None.")
    if not 1 <= window <= MAX_LENGTH:
        raise ValueError(f"window is {window}; expected 1 to {MAX_LENGTH:,} tokens, or None.")
    if encoding.element.bits >= 16:
        raise ValueError(
            f"window keeps some tokens in 16 bits, and format {encoding.name!r} has them all so. "
            "Choose a smaller format, or leave window out."
        )


def enable(model: Any, format: str = "bf16", *, rotate: bool | None = None, window: int | None = None) -> Any:
    """Makes the model cache its latents in `format`, and decode from them with absorbed projections.

    The weights stay as they are, and prompts take the model's own attention. Returns the model, which may be
    wrapped, as by PEFT. A step that decode cannot compute as the stock model would raises a ValueError.

    Args:
        rotate: mix each 64 values by a Hadamard matrix before they are quantized, which spreads outliers.
            By default, for the formats of under 8 bits: int6, mxfp4 and mxfp4_16.
        window: a query reads so many of the newest tokens, its own among them, and the first four of its
            sequence in bf16. It reads all the others in `format`.
    """
    encoding = formats.find(format)
    if format not in formats.USUAL:
        raise ValueError(
            f"format is {format!r}, which holds only DeepSeek-V4's tokens; expected {either(formats.USUAL)}."
        )
    if rotate not in (None, True, False):
        raise TypeError(f"rotate is {rotate!r}; expected True, False or None.")
    if window is not None:
        _check_window(window, encoding)
    bodies = stock.bodies(model) if isinstance(model, torch.nn.Module) else []
    modules = [
        module for each in bodies for module in stock.attentions(each) if not stock.is_windowed(module)
    ]
    if not bodies:
        raise TypeError(
            f"model is a {type(model).__name__}; expected one of transformers' own models with latent "
            "attention and a kv_b_proj, such as DeepSeek-V2 or V3."
            + NOT_V4
            * (getattr(getattr(model, "config", None), "model_type", None) == "deepseek_v4")
        )
    if not modules:
        raise ValueError("No self_attn of the model is transformers' own, so none has a kv_b_proj to absorb.")
    for module in modules:
        checks.check_module(module)
        if reason := checks.misfit(module, encoding):
            raise ValueError(reason)
    for module in {(type(module), module.qk_rope_head_dim): module for module in modules}.values():
        trial.check(module)

    form = Form(encoding.name, encoding.element.bits < 8 if rotate is None else bool(rotate), window)
    for each in bodies:
        body.patch(each, form)
    for module in modules:
        attention.patch(module)
    for module in model.modules():
        if hasattr(type(module), BATCHING) and module not in bodies:
            patches.apply(module, BATCHING, _refuse_batching)
    return model


def disable(model: Any) -> None:
    """Undoes `enable`."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        patches.undo(module)
