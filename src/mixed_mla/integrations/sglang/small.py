"""Caches of under 8 bits a value: their names, and the arguments that do not go with them."""

from collections.abc import Iterator
from typing import Any

from ...data.facts import either
from ...formats import FORMATS, Widths
from ..rotation import ROTATED

FP4 = "fp4_mx_block16"  # SGLang's own pool, which is our mxfp4_16. Those of ROTATED are pools of ours
NAMES = (FP4, *ROTATED)
# fa3 casts its queries to the dtype of SGLang's pool, which ours gives as the model's.
PREFILLS = {FP4: ("flashinfer", "torch_native")} | dict.fromkeys(
    ROTATED, ("fa3", "flashinfer", "torch_native")
)
COPIES = "it copies the cache's memory as if that held plain tokens"
SHARDS = "it writes the cache by rules of its own"
WHOLE = "prefill would decode a whole layer of the cache for each prefix"
REFUSED = {
    "enable_hierarchical_cache": COPIES,
    "enable_lmcache": COPIES,
    "enable_flexkv": COPIES,
    "enable_hisparse": COPIES,
    "enable_unified_cache_external_linker": COPIES,
    "radix_cache_backend": COPIES,
    "disaggregation_mode": COPIES,
    "kv_canary": COPIES,
    "enable_prefill_cp": SHARDS,
    "enable_prefill_context_parallel": SHARDS,
    "disable_chunked_prefix_cache": WHOLE,
    "flashinfer_mla_disable_ragged": WHOLE,
    "prefill_only_disable_kv_cache": "it allocates no cache",
    "speculative_draft_attention_backend": "it would decode a whole layer of the cache for each draft",
    "speculative_draft_kv_cache_dtype": "a draft model's cache must be of the same type",
}
OFF = None, False, "null", "none"
OTHER_CACHE = "pass --kv-cache-dtype auto or fp8_e4m3."

Refusal = tuple[str, str]  # what we cannot serve, and the way out


def choose_defaults(args: Any) -> None:
    """Before SGLang resolves them, for the arguments that were not given."""
    if args.cuda_graph_backend_prefill is None:
        args.cuda_graph_backend_prefill = "disabled"
    unnamed = args.attention_backend is None and args.prefill_attention_backend is None
    if args.kv_cache_dtype == FP4 and unnamed and args.device != "cpu":
        args.attention_backend = "flashinfer"


def of_flags(args: Any) -> Iterator[Refusal]:
    cache = f"a cache of {args.kv_cache_dtype}"
    found = {name: why for name, why in REFUSED.items() if getattr(args, name, None) not in OFF}
    found |= {name: SHARDS for name in ("dcp_size", "attn_cp_size") if getattr(args, name) > 1}
    for name, why in found.items():
        yield f"{cache} with --{name.replace('_', '-')}: {why}", f"Drop that flag, or {OTHER_CACHE}"


def of_resolved(args: Any, widths: Widths, release: str) -> Iterator[Refusal]:
    name, prefill = args.kv_cache_dtype, args.prefill_attention_backend or args.attention_backend
    cache = f"a cache of {name}"
    if name in ROTATED and widths not in (held := FORMATS[ROTATED[name]].holds):
        expected = either([f"{x.latent} + {x.rotary}" for x in held])
        yield (
            f"{cache} for tokens of {widths.latent} + {widths.rotary}; expected {expected}",
            f"Instead, {OTHER_CACHE}",
        )
    if prefill not in PREFILLS[name]:
        yield (
            f"{cache} beside SGLang's {prefill} prefill",
            f"Pass --prefill-attention-backend {PREFILLS[name][0]}.",
        )
    if args.cuda_graph_config.prefill.backend != "disabled":
        yield f"{cache} with graphs of prefill: {WHOLE}", "Pass --cuda-graph-backend-prefill disabled."
    if args.speculative_algorithm and args.speculative_attention_mode != "decode":
        yield f"{cache} whose drafts SGLang's prefill verifies", "Pass --speculative-attention-mode decode."
    if name == FP4 and release == "0.5.17" and args.speculative_algorithm and args.speculative_eagle_topk > 1:
        yield (
            f"{cache} with a tree of drafts: this release moves accepted tokens without their scales",
            "Pass --speculative-eagle-topk 1, or --kv-cache-dtype mxfp4_rotated.",
        )
