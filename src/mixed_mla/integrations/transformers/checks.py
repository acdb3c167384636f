"""Decode runs neither `kv_b_proj` nor the attention function. This refuses what it would miss by that."""

import sys
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...data import torch_private
from ...data.facts import either
from ...formats import LATENT, ROTARY, Format
from . import indexed, patches, stock
from .picks import is_indexed
from .projection import WAY_OUT, linear_of

KINDS = ("eager", "sdpa", "flash", "flex")  # each has a function `<kind>_attention_forward`
# Arguments that a model hands on to those functions, and that change what one of them computes.
OPTIONS = "position_bias", "s_aux", "softcap", "sliding_window", "indices", "cu_seq_lens_q", "cu_seq_lens_k"
MASK_OF_PICKS = "build_attention_mask_from_topk"  # what a top-k family calls before eager or sdpa attention


def check_module(module: Any) -> Any:
    """Returns the layer to absorb."""
    if is_indexed(module) and not (indexed.IS_AVAILABLE and hasattr(family_of(module), MASK_OF_PICKS)):
        raise ValueError(
            f"{type(module).__name__}, of model type {module.config.model_type!r}, has an indexer. In this "
            "release of transformers it does not keep that one's keys beside cached latents, as it does in "
            "5.27. Upgrade transformers, or use the stock model."
        )
    for name, most in ("kv_lora_rank", LATENT), ("qk_rope_head_dim", ROTARY):
        if (width := getattr(module, name)) > most:
            raise ValueError(f"The model's {name} is {width}; the limit is {most}.")
    kind, patch = stock.ancestor(module), patches.of(module)
    # A wrapper that came after ours still runs. One that came before would not.
    forward = vars(module).get("forward") if patch is None else patch.displaced
    own_forward = type(module).forward is kind.forward and stock.is_shipped(kind.forward)
    for name, own in (
        ("forward", own_forward and stock.stands_for_class(module, "forward", forward)),
        ("expand_kv", stock.has_method_of(module, kind, "expand_kv")),
    ):
        if not own:
            raise ValueError(
                f"The {name} of layer {module.layer_idx}'s self_attn, a {type(module).__name__}, is not "
                f"transformers' own, and decode would pass it and kv_b_proj by. Restore it, {WAY_OUT}"
            )
    linear = linear_of(module)
    if linear.bias is not None and sinks_of(module) is not None:
        raise ValueError(
            f"kv_b_proj of layer {module.layer_idx} has a bias, which decode cannot absorb where attention "
            f"has sinks. Remove it, {WAY_OUT}"
        )
    return linear


def misfit(module: Any, format: Format) -> str | None:
    """Other formats pad a narrow token. In int6 most would then take more bytes than in fp8."""
    widths = module.kv_lora_rank, module.qk_rope_head_dim
    if format.name != "int6" or widths in format.holds:
        return None
    held = either(["{} + {}".format(*x) for x in format.holds])
    return (
        f"Format 'int6' holds a kv_lora_rank + qk_rope_head_dim of {held}, and the model has "
        f"{widths[0]} + {widths[1]}. Choose 'fp8' with rotate=True, or 'mxfp4'."
    )


def sinks_of(module: Any) -> Any:
    """`[heads]` or None. A family that has them reads this attribute in its eager attention."""
    return getattr(module, "sinks", None)


def family_of(module: Any) -> Any:
    """The Python module that defines the model."""
    return sys.modules[stock.ancestor(module).__module__]


def attention_kind(module: Any) -> str | None:
    """One of KINDS, or None for a stranger's attention function."""
    name = module.config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name, family_of(module).eager_attention_forward)
    if not stock.is_shipped(function):
        return None
    kind = function.__name__.removesuffix("_attention_forward")
    return kind if kind in KINDS else None


def check_call(module: Any, kind: str | None, batch: int, mask: Any, given: dict[str, Any]) -> None:
    """Takes what reaches the attention function."""
    if kind is None:
        raise ValueError(
            f"attn_implementation is {module.config._attn_implementation!r}, whose function is not "
            f"transformers' own eager, sdpa, flash or flex attention. Decode would not call it. "
            f"Choose one of those, {WAY_OUT}"
        )
    if torch_private.has_global_forward_hooks():
        raise ValueError(
            f"A global module hook is registered, and decode does not call kv_b_proj. Remove it, {WAY_OUT}"
        )
    if given.get("dropout"):
        raise ValueError(
            f"attention_dropout is {given['dropout']} in train mode, and decode has no dropout. "
            f"Call model.eval(), {WAY_OUT}"
        )
    if given.get("output_attentions", module.config.output_attentions):
        raise ValueError("output_attentions is not supported: decode never forms the weights.")
    own = {"s_aux": sinks_of(module), "indices": given.get("indices") if is_indexed(module) else None}
    kinds = ("eager",) if own["s_aux"] is not None else ("eager", "sdpa") if is_indexed(module) else KINDS
    if kind not in kinds:
        raise ValueError(
            f"attn_implementation is {module.config._attn_implementation!r}; expected {either(kinds)}, which "
            f"apply the sinks or the indexer's picks of {module.config.model_type!r}."
        )
    if is_indexed(module) and (own["indices"] is None or mask is not None):
        raise ValueError(
            f"Model type {module.config.model_type!r} has an indexer, but its attention was not given just "
            "the indices that it picks. Call disable(model)."
        )
    for name in OPTIONS:
        if given.get(name) is not None and given[name] is not own.get(name):
            raise ValueError(f"{name} is not supported in a decode step. Leave it out, {WAY_OUT}")
    positions = given.get("position_ids")
    if kind != "flash" or positions is None or mask is not None:
        return
    if batch == 1 < positions.shape[-1] and (positions.diff() != 1).any():
        raise ValueError(
            "position_ids are not consecutive, which flash attention takes for packed sequences. "
            "A decode step has one sequence in a row."
        )
