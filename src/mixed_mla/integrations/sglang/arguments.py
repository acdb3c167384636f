"""What our name means among SGLang's arguments, and which of them we refuse, before any weight is loaded."""

import importlib.metadata
import logging
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from ...data.facts import either
from ...formats import ALL_WIDTHS, Widths
from ..rotation import ROTATED
from . import small

NAME = "mixed_mla"
TESTED = ("0.5.17", "1.0.1")  # SGLang changes the meaning of a batch's fields from release to release
CACHES = "auto", "bf16", "bfloat16", "fp8_e4m3", *small.NAMES
DRAFTERS = "EAGLE", "EAGLE3", "STANDALONE"  # NEXTN has become EAGLE by the time that we look
MAX_QUERIES = 16
UNTRIED = "it has not been run with this back end"
REFUSED = {
    "enable_deterministic_inference": "a preempted request would get other bits from SGLang's prefill",
    "enable_pdmux": "our kernel counts on all of a card's SMs",
    "cuda_graph_persistence": "a saved graph would name memory of ours that SGLang does not restore",
    "enable_unified_memory": "its slots are virtual, and we read them as they are",
    "enable_page_major_kv_layout": UNTRIED,
    "enable_kv_cache_sharding": UNTRIED,
    "enable_two_batch_overlap": UNTRIED,
    "enable_multi_layer_eagle": UNTRIED,
    "speculative_adaptive": UNTRIED,
}
ANOTHER = "Choose another attention back end."

logger = logging.getLogger(__name__)


def refuse(what: str, way_out: str = ANOTHER) -> NoReturn:
    raise ValueError(f"{NAME} cannot serve {what}. {way_out}")


def _refuse_first(refusals: Iterable[small.Refusal]) -> None:
    for refusal in refusals:
        refuse(*refusal)


def version() -> str:
    return importlib.metadata.version("sglang").partition("+")[0]


def resolved(args: Any) -> Any:
    """The arguments with SGLang's defaults and corrections, which 1.0 keeps apart from what the user gave."""
    from sglang.srt.arg_groups.overrides import resolved_view

    return resolved_view(args)


def selected(args: Any) -> bool:
    draft = getattr(args, "speculative_draft_attention_backend", None)
    return NAME in (
        args.attention_backend,
        args.prefill_attention_backend,
        args.decode_attention_backend,
        draft,
    )


def resolve(original: Callable[[Any], None], args: Any) -> None:
    """Wraps SGLang's own resolution. `--attention-backend` is made to leave prefill to SGLang's default."""
    if not selected(args):
        if args.kv_cache_dtype in ROTATED:
            refuse(
                f"a cache of {args.kv_cache_dtype} to another back end",
                f"Pass --attention-backend {NAME}, or another --kv-cache-dtype.",
            )
        return original(args)
    _check_version()
    _check_flags(args)  # first too, or SGLang may refuse them in the name of a back end that nobody chose
    if args.attention_backend == NAME and args.decode_attention_backend in (None, NAME):
        args.attention_backend, args.decode_attention_backend = None, NAME
        if args.prefill_attention_backend is None:  # else SGLang's flag says which of the two verifies
            args.speculative_attention_mode = "decode"
    if args.kv_cache_dtype in small.NAMES:
        small.choose_defaults(args)
    original(args)
    check(args)


def _check_version() -> None:
    if (found := version()) not in TESTED:
        refuse(
            f"SGLang {found}: it is tested with {', '.join(TESTED)}",
            "Install one of those, upgrade mixed-mla, or choose another attention back end.",
        )


def _check_flags(args: Any) -> None:
    for name, reason in REFUSED.items():
        if getattr(args, name, None) not in (None, False, "off"):
            flag = "--" + name.replace("_", "-")
            refuse(f"with {flag}: {reason}", "Drop that flag, or choose another attention back end.")
    if args.kv_cache_dtype not in CACHES:
        refuse(f"SGLang's {args.kv_cache_dtype} cache", f"Give --kv-cache-dtype {either(CACHES)}.")
    if args.kv_cache_dtype in small.NAMES:
        _refuse_first(small.of_flags(args))


def widths_of(config: Any) -> Widths:
    return Widths(config.kv_lora_rank, config.qk_rope_head_dim)


def check_model(config: Any, way_out: str = ANOTHER) -> None:
    """Takes SGLang's `ModelConfig`."""
    if config.attention_arch.name != "MLA":
        refuse(f"{config.hf_config.architectures[0]}, whose attention is not MLA", way_out)
    if getattr(config.hf_text_config, "index_topk", None):
        refuse("a model with sparse attention in SGLang", way_out)
    if (widths := widths_of(config)) not in ALL_WIDTHS:
        latents, rotaries = (either(sorted(set(own))) for own in zip(*ALL_WIDTHS, strict=True))
        found = f"tokens of {widths.latent} latent and {widths.rotary} rotary values"
        refuse(f"{found}; expected {latents} latent, with {rotaries} rotary", way_out)
    if config.dtype not in (torch.bfloat16, torch.float16):
        refuse(f"a model in {config.dtype}", "Pass --dtype bfloat16 or float16.")


def scales_by_position(config: Any) -> bool:
    """SGLang applies that scale only where it joins a query's two parts, and merges no shards there."""
    return bool(getattr(config.hf_text_config, "llama_4_scaling", None))


def branches(args: Any) -> int:
    """That a draft model follows at each step. With more than one, drafts are a tree and not a chain."""
    return int(args.speculative_eagle_topk) if args.speculative_algorithm else 1


def _check_drafts(args: Any) -> None:
    if args.speculative_algorithm not in DRAFTERS:
        refuse(f"{args.speculative_algorithm} drafts", f"Use NEXTN, {', '.join(DRAFTERS)} or no drafts.")
    if args.speculative_num_draft_tokens > MAX_QUERIES:
        flag = f"draft-tokens {MAX_QUERIES}" if branches(args) > 1 else f"steps {MAX_QUERIES - 1}"
        refuse(f"over {MAX_QUERIES} draft tokens", f"Pass --speculative-num-{flag} or less.")
    if args.dcp_size > 1:
        refuse(
            "drafts over a sharded cache, whose masks go by global position", "Drop --dcp-size or the drafts."
        )
    if args.speculative_attention_mode != "decode":
        logger.warning(
            "SGLang's prefill verifies drafts. To use %s, pass --speculative-attention-mode decode.", NAME
        )


def _check_shards(config: Any, prefill: str) -> None:
    if scales_by_position(config):
        refuse("a sharded cache for a model with llama_4_scaling", "Drop --dcp-size.")
    if prefill == "fa3" and version() == "0.5.17":
        refuse(
            "a sharded cache beside this release's fa3 prefill, which would misread it",
            "Pass --prefill-attention-backend flashinfer.",
        )


def check(given: Any) -> None:
    _check_version()
    args = resolved(given)
    prefill = args.prefill_attention_backend or args.attention_backend
    if NAME in (prefill, args.speculative_draft_attention_backend):
        refuse(
            "prefill, which stays SGLang's, in a draft model too",
            "Name it in --attention-backend or --decode-attention-backend alone.",
        )
    if args.decode_attention_backend != NAME:
        refuse(f"with {args.decode_attention_backend} chosen for decode", "Name one back end for decode.")
    if args.device not in ("cuda", "cpu") or torch.version.hip:
        refuse("in SGLang on this device: only NVIDIA's paths through SGLang have been run")
    _check_flags(args)
    check_model(config := _model_config(given))
    if args.kv_cache_dtype in small.NAMES:
        _refuse_first(small.of_resolved(args, widths_of(config), version()))
    if args.speculative_algorithm:
        _check_drafts(args)
    if args.dcp_size > 1:
        _check_shards(config, prefill)


def _model_config(args: Any) -> Any:
    from sglang.srt.arg_groups import overrides

    return args.get_model_config() if hasattr(args, "get_model_config") else overrides.model_config_of(args)
