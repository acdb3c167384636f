"""The forward pass of a model's body: it brings our cache, and leaves it as it was if the pass fails."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from . import attention, checks, patches, stock
from .adoption import Form, adopt, is_recurrent
from .cache import MAX_QUERIES, LatentLayer
from .step import Step


def _wants_cache(body: Any, given: dict[str, Any]) -> bool:
    """Checkpointing turns the cache off. One made here would also hide packed sequences from the mask."""
    wanted = body.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return wanted and not (body.gradient_checkpointing and body.training)


def _attentions(body: Any) -> list[Any]:
    """Modules may have been changed or replaced since `enable`."""
    modules: list[Any] = []
    for layer in body.layers:
        own = getattr(layer, "self_attn", None)
        modules += own if isinstance(own, torch.nn.ModuleList) else [own]
    return [module for module in modules if stock.is_attention(module)]


def _prepare_attention(module: Any, decodes: bool) -> None:
    if not patches.in_force(module):
        attention.patch(module)
    if decodes:
        checks.check_module(module)


def _attempt(run: Callable[[], Any], layers: list[LatentLayer], step: Step, tears: bool = False) -> Any:
    """The result. If there is none, or the step says to repeat, the layers are left at their old lengths."""
    marks, result = [layer.mark() for layer in layers], None
    for layer in layers:
        layer.step = step
    try:
        outcome = run()
        result = None if step.must_repeat() else outcome
    finally:
        for layer, mark in zip(layers, marks, strict=True):
            layer.step = None
            if result is None:
                for name, value in mark.items():
                    setattr(layer, name, value)
                layer.is_torn = tears
    return result


def _forward_in(
    form: Form, parameters: list[str], body: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    given = stock.by_name(parameters, args, kwargs)
    cache = given["cache"]
    if cache is None:
        if not _wants_cache(body, given):
            return run(*args, **kwargs)
        cache = DynamicCache(config=body.config)
        args, kwargs = (), stock.with_cache(parameters, given, cache)

    modules = _attentions(body)
    windowed = [module.layer_idx for module in modules if stock.is_windowed(module)]
    layers = adopt(cache, body.config.num_hidden_layers, windowed, form)
    inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    decodes = inputs is not None and layers[0].length > 0 and inputs.shape[1] <= MAX_QUERIES
    for module in modules:
        if not stock.is_windowed(module):
            _prepare_attention(module, decodes)
    whole_pass = partial(run, *args, **kwargs)
    tears = bool(windowed) or any(map(is_recurrent, cache.layers))  # such a state cannot be put back
    # A value that is out of range is rare. To look for one in each layer, the host would wait for the GPU.
    if decodes and not tears and not torch.compiler.is_compiling():
        result = _attempt(whole_pass, layers, Step(partial(stock.can_run_twice, body)))
        if result is not None:
            return result
    return _attempt(whole_pass, layers, Step(), tears)


def _forward(format: str, rotate: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A model that an earlier release pickled names this."""
    return _forward_in(Form(format, rotate), *args, **kwargs)


def patch(body: Any, form: Form) -> None:
    parameters = stock.parameters_of(stock.ancestor(body))
    stock.cache_name(parameters)
    patches.apply(body, "forward", partial(_forward_in, form, parameters))
