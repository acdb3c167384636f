"""Puts our layers into a cache of transformers'."""

from collections.abc import Collection
from typing import Any, NamedTuple

from transformers import Cache, DynamicLayer
from transformers.cache_utils import LinearAttentionLayer

from . import stock
from .cache import LatentLayer
from .indexed import Compressed, IndexedLayer

OURS = {DynamicLayer: LatentLayer, Compressed: IndexedLayer}  # for each class of transformers'


class Form(NamedTuple):
    """How tokens are kept: the arguments of `enable`."""

    format: str
    rotate: bool = False
    window: int | None = None

    def __str__(self) -> str:
        return f"format={self.format!r}, rotate={self.rotate}, window={self.window}"


def _form_of(layer: LatentLayer) -> Form:
    return Form(layer.format.name, layer.rotate, layer.window)


def is_recurrent(layer: Any) -> bool:
    """As most of a hybrid model's are. Those stay the model's own."""
    return type(layer) is LinearAttentionLayer


def _holds_nothing(layer: Any) -> bool:
    """As that of a layer which reads an earlier one's tokens."""
    return type(layer).__name__ == "DummyLayer" and type(layer).__module__ == Cache.__module__


def _is_usable(layer: Any) -> bool:
    if type(layer) in OURS.values():
        return stock.stands_for_class(layer, "update", vars(layer).get("update"))
    is_stock = type(layer) in OURS and stock.has_method_of(layer, DynamicLayer, "update")
    return is_stock and not layer.get_seq_length()


def adopt(cache: Any, count: int, windowed: Collection[int], form: Form) -> list[LatentLayer]:
    """Gives our layers to an empty cache, such as `generate` makes, but for `windowed`. Returns them."""
    if not isinstance(cache, Cache) or not stock.has_method_of(cache, Cache, "update"):
        raise ValueError(
            f"The cache (past_key_values) is a {type(cache).__name__} without the update of a DynamicCache. "
            "Decode would not call the one that it has. Pass a DynamicCache, or call disable(model)."
        )
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(len(cache.layers), count)]
    ours = {
        index: layer
        for index, layer in enumerate(cache.layers)
        if not (is_recurrent(layer) or _holds_nothing(layer) or index in windowed)
    }
    if cache.offloading or not ours or not all(map(_is_usable, ours.values())):
        raise ValueError(
            "The cache (past_key_values) must be None, an empty DynamicCache, or one filled after enable(), "
            "with no offloading and no layers of another kind. Leave cache_implementation unset."
        )
    if any(getattr(layer, "is_torn", False) for layer in ours.values()):
        raise ValueError(
            "A pass over this cache (past_key_values) failed, and its recurrent layers or sliding "
            "windows cannot be put back as they were. Start a new cache, or reset it."
        )
    for index, layer in ours.items():
        if isinstance(layer, LatentLayer) and _form_of(layer) == form:
            layer.take_back()
        elif not layer.get_seq_length():
            cache.layers[index] = OURS.get(type(layer), type(layer))(*form)
            if getattr(layer, "record_past", False):  # as `generate` asks of an indexer's keys, to crop them
                cache.layers[index].activate_past_recording()
        else:
            raise ValueError(
                f"The cache (past_key_values) was filled under {_form_of(layer)}, and the model now has "
                f"{form}. Start a new cache, or call enable() as before."
            )
    return [cache.layers[index] for index in ours]
