"""An attention module's forward pass for a few new tokens.

The family's own `forward` runs, so all that it does to the query, the new latents and the output still
happens. It calls three things that are ours: the cache's `update`, `expand_kv` and the attention function.
The first two hand on a `NeverExpanded`, and the third decodes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from . import checks, gradients, patches, projection, stock
from .cache import MAX_QUERIES, LatentLayer
from .masks import Mask
from .stand_in import StandIn
from .step import Step

FUNCTION = "mixed_mla_decode"  # the name by which a `forward` finds `_attend`


class NeverExpanded:
    """Stands for a layer's keys or values. It is no tensor, so a family that would change them fails."""

    def __init__(self, new: Tensor) -> None:
        self.new = new  # the step's own tokens, `[batch, 1, tokens, width]`


class _Decoding(StandIn):
    """Both the module and the cache, to the module's `forward`."""

    def __init__(self, module: Any, layer: LatentLayer, step: Step) -> None:
        super().__init__(module, config=StandIn(module.config, _attn_implementation=FUNCTION))
        self._layer, self._step = layer, step

    def update(self, latent: Tensor, rotary: Tensor, *_: Any, **__: Any) -> tuple[NeverExpanded, ...]:
        return NeverExpanded(latent), NeverExpanded(rotary)

    def expand_kv(self, latent: Any, rotary: Any) -> tuple[Any, Any]:
        return latent, rotary


def _use_mask(
    module: Any, mask: Any, given: dict[str, Any], shape: Any, layer: LatentLayer, step: Step
) -> Mask:
    causal = bool(module.is_causal if given.get("is_causal") is None else given["is_causal"])
    batch, count = shape
    return step.use_mask(mask, checks.attention_kind(module), causal, batch, count, layer.length + count)


def _attend(
    decoding: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, *, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    if not isinstance(key, NeverExpanded) or not isinstance(value, NeverExpanded):
        raise ValueError(
            f"The keys and values of {decoding.config.model_type!r} did not come straight from mixed-mla's "
            f"cache. Only enable(model) may choose attn_implementation {FUNCTION!r}."
        )
    module, layer, step = decoding._original, decoding._layer, decoding._step
    linear, (batch, _, count, _) = checks.check_module(module), query.shape
    mask = _use_mask(module, attention_mask, given, (batch, count), layer, step)
    checks.check_call(module, mask.kind, batch, attention_mask, given)
    mask.read()
    layer.append(key.new[:, 0], value.new[:, 0], step)
    attend = partial(layer.attend, softmax_scale=scaling, step=step)
    return projection.absorbed(module, linear, query, attend), None


AttentionInterface.register(FUNCTION, _attend)


def _forward(
    parameters: list[str], module: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    given = stock.by_name(parameters, args, kwargs)
    layers = getattr(given["cache"], "layers", ())
    if module.layer_idx >= len(layers) or not isinstance(layer := layers[module.layer_idx], LatentLayer):
        return run(*args, **kwargs)

    layer.take_back()
    shape, step = given["hidden_states"].shape[:2], layer.step or Step()
    if layer.length:
        gradients.refuse_forward_mode()
    if shape[1] > MAX_QUERIES or not layer.length:
        _use_mask(module, given.get("attention_mask"), given, shape, layer, step)
        return run(*args, **kwargs)
    decoding = _Decoding(module, layer, step)
    return stock.ancestor(module).forward(decoding, **stock.with_cache(parameters, given, decoding))


def patch(module: Any) -> None:
    patches.apply(module, "forward", partial(_forward, stock.parameters_of(stock.ancestor(module))))
