"""An attention module's forward pass for a few new tokens.

The family's own `forward` runs, so all that it does to the query, the new latents and the output still
happens. It calls three things that are ours: the cache's `update`, `expand_kv` and the attention function.
The first two hand on a `NeverExpanded`, and the third decodes. A top-k family's indexer runs too, over
its own keys, and the third gets its picks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from . import checks, gradients, patches, projection, stock
from .cache import MAX_QUERIES, LatentLayer
from .masks import Mask
from .picks import COUNTS, is_indexed
from .stand_in import StandIn
from .step import Step

FUNCTION = "mixed_mla_decode"  # the name by which a `forward` finds `_attend`
# Under a name with "flash" in it, a top-k family hands over its picks and builds no mask of them.
INDEXED_FUNCTION = "mixed_mla_flash_decode"


class NeverExpanded:
    """Stands for a layer's keys or values. It is no tensor, so a family that would change them fails."""

    def __init__(self, layer: LatentLayer, new: Tensor) -> None:
        self.layer, self.new = layer, new  # the step's own tokens, `[batch, 1, tokens, width]`
        self.shape = *new.shape[:2], layer.length + new.shape[2], new.shape[3]


class _Cache(StandIn):
    """The cache, to a module's `forward`."""

    def __init__(self, cache: Any, layer: Any) -> None:
        super().__init__(cache, _layer=layer)

    def update(self, latent: Tensor, rotary: Tensor, *_: Any, **__: Any) -> tuple[NeverExpanded, ...]:
        return NeverExpanded(self._layer, latent), NeverExpanded(self._layer, rotary)


class _Decoding(StandIn):
    """The module, to its own `forward`."""

    def __init__(self, module: Any, layer: Any, step: Step) -> None:
        function = INDEXED_FUNCTION if is_indexed(module) else FUNCTION
        super().__init__(module, config=StandIn(module.config, _attn_implementation=function))
        self._layer, self._step = layer, step

    def expand_kv(self, latent: Any, rotary: Any) -> tuple[Any, Any]:
        return latent, rotary


def _use_mask(module: Any, mask: Any, given: dict[str, Any], shape: Any, length: int, step: Step) -> Mask:
    causal = bool(module.is_causal if given.get("is_causal") is None else given["is_causal"])
    kind, (batch, count) = COUNTS if is_indexed(module) else checks.attention_kind(module), shape
    return step.use_mask(mask, kind, causal, batch, count, length)


def _attend(
    decoding: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    if not isinstance(key, NeverExpanded) or not isinstance(value, NeverExpanded):
        raise ValueError(
            f"The keys and values of {decoding.config.model_type!r} did not come straight from mixed-mla's "
            f"cache. Only enable(model) may choose attn_implementation {FUNCTION!r}."
        )
    module, layer, step = decoding._original, key.layer, decoding._step
    linear, (batch, _, count, _) = checks.check_module(module), query.shape
    checks.check_call(module, checks.attention_kind(module), batch, attention_mask, given)
    if (picks := given.get("indices")) is None:
        _use_mask(module, attention_mask, given, (batch, count), key.shape[2], step).read()
    if layer is decoding._layer:  # otherwise an earlier module has cached them, and shares them
        layer.append(key.new[:, 0], value.new[:, 0], step)
    sinks = checks.sinks_of(module)
    attend = partial(layer.attend, softmax_scale=scaling, step=step, picks=picks, sinks=sinks)
    return projection.absorbed(module, linear, query, attend), None


AttentionInterface.register(FUNCTION, _attend)
AttentionInterface.register(INDEXED_FUNCTION, _attend)


def _decoding_step(module: Any, given: dict[str, Any]) -> Step | None:
    """This module's, if it is a decode step over our cache."""
    if getattr(module, "is_kv_shared_layer", False):
        lent = [keys for keys, _ in given["shared_kv_states"].values() if isinstance(keys, NeverExpanded)]
        return lent[0].layer.step or Step() if lent else None
    layers = getattr(given["cache"], "layers", ())
    if module.layer_idx >= len(layers) or not isinstance(layer := layers[module.layer_idx], LatentLayer):
        return None
    layer.take_back()
    shape, step = given["hidden_states"].shape[:2], layer.step or Step()
    if layer.length:
        gradients.refuse_forward_mode()
    decodes = layer.length > 0 and shape[1] <= MAX_QUERIES
    if not decodes or is_indexed(module):  # in which cases the mask does not reach `_attend`
        _use_mask(module, given.get("attention_mask"), given, shape, layer.length + shape[1], step)
    return step if decodes else None


def _forward(
    parameters: list[str], module: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    given = stock.by_name(parameters, args, kwargs)
    if (step := _decoding_step(module, given)) is None:
        return run(*args, **kwargs)
    layer = given["cache"].layers[module.layer_idx]
    keywords = stock.with_cache(parameters, given, _Cache(given["cache"], layer))
    return stock.ancestor(module).forward(_Decoding(module, layer, step), **keywords)


def patch(module: Any) -> None:
    patches.apply(module, "forward", partial(_forward, stock.parameters_of(stock.ancestor(module))))
