"""The forward pass of a model's body: it brings our cache, and leaves it as it was if the pass fails."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from . import attention, checks, patches, stock
from .cache import MAX_QUERIES, LatentLayer, adopt, is_recurrent
from .step import Step


def _wants_cache(body: Any, given: dict[str, Any]) -> bool:
    """Checkpointing turns the cache off. One made here would also hide packed sequences from the mask."""
    wanted = body.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return wanted and not (body.gradient_checkpointing and body.training)


def _prepare_attention(body: Any, decodes: bool) -> None:
    """Modules may have been changed or replaced since `enable`."""
    for layer in body.layers:
        own: Any = getattr(layer, "self_attn", None)
        for module in own if isinstance(own, torch.nn.ModuleList) else [own]:
            if stock.is_attention(module):
                if not patches.in_force(module):
                    attention.patch(module)
                if decodes:
                    checks.check_module(module)


def _attempt(run: Callable[[], Any], layers: list[LatentLayer], step: Step, recurrent: bool = False) -> Any:
    """The result. If there is none, or the step says to repeat, the layers are left at their old lengths."""
    states, result = [(layer.length, layer.history) for layer in layers], None
    for layer in layers:
        layer.step = step
    try:
        outcome = run()
        result = None if step.must_repeat() else outcome
    finally:
        for layer, (length, history) in zip(layers, states, strict=True):
            layer.step = None
            if result is None:
                layer.length, layer.history, layer._lent = length, history, None
                layer.is_torn = recurrent
    return result


def _forward(
    format: str,
    rotate: bool,
    parameters: list[str],
    body: Any,
    run: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = stock.by_name(parameters, args, kwargs)
    cache = given["cache"]
    if cache is None:
        if not _wants_cache(body, given):
            return run(*args, **kwargs)
        cache = DynamicCache(config=body.config)
        args, kwargs = (), stock.with_cache(parameters, given, cache)

    layers = adopt(cache, body.config.num_hidden_layers, format, rotate)
    inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    decodes = inputs is not None and layers[0].length > 0 and inputs.shape[1] <= MAX_QUERIES
    _prepare_attention(body, decodes)
    whole_pass = partial(run, *args, **kwargs)
    recurrent = any(map(is_recurrent, cache.layers))  # such a state cannot be put back
    # A value that is out of range is rare. To look for one in each layer, the host would wait for the GPU.
    if decodes and not recurrent and not torch.compiler.is_compiling():
        result = _attempt(whole_pass, layers, Step(partial(stock.can_run_twice, body)))
        if result is not None:
            return result
    return _attempt(whole_pass, layers, Step(), recurrent)


def patch(body: Any, format: str, rotate: bool) -> None:
    parameters = stock.parameters_of(stock.ancestor(body))
    stock.cache_name(parameters)
    patches.apply(body, "forward", partial(_forward, format, rotate, parameters))
