"""What we do not serve, each with its reason and the way out. All are raised while vLLM starts."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonBackend
from vllm.platforms import current_platform

from ...formats import ALL_WIDTHS, SIZED, Widths
from ..rotation import ROTATED
from . import NAME
from .caches import BLOCK_WIDTHS, FORMATS, ONLY_OURS

LEAVE = f"Leave out --attention-backend {NAME}."
OTHER_CACHE = "Choose another --kv-cache-dtype, such as fp8."
MODEL_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8_block": torch.bfloat16}
LAYER_OPTIONS = "alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "sinks"


def refuse(reasons: Iterator[str]) -> None:
    if found := list(reasons):
        raise ValueError("\n  ".join(["mixed-mla cannot serve this configuration.", *found]))


def of_engine(
    config: Any, *, use_mla: bool, use_sparse: bool, dtype: torch.dtype, **asked: Any
) -> Iterator[str]:
    """Takes what vLLM asks a back end about each kind of layer."""
    if not use_mla:
        yield f"The model has attention layers that are not MLA, or VLLM_MLA_DISABLE is set. {LEAVE}"
        return
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"In vLLM it is for NVIDIA cards, and this is {current_platform.device_name}. {LEAVE}"
    name, parallel = asked["kv_cache_dtype"] or "auto", config.parallel_config
    format = FORMATS.get(name)
    if name not in FORMATS:
        yield f"It does not read a {name} cache. Give --kv-cache-dtype one of {', '.join(FORMATS)}."
    if dtype not in MODEL_DTYPES.values():
        yield f"The model runs in {dtype}. Pass --dtype bfloat16 or --dtype float16."
    elif (needed := MODEL_DTYPES.get(format or "", dtype)) != dtype:
        flag = f"--dtype {str(needed).removeprefix('torch.')}"
        yield f"A {name} cache does not go with {dtype}. Pass {flag}, or another --kv-cache-dtype."
    if (asked["block_size"] or 0) % (unit := 64 if use_sparse else 16):
        yield f"Pages hold {asked['block_size']} tokens. Give --block-size a multiple of {unit}."
    if parallel.prefill_context_parallel_size > 1:
        yield "It has no prefill context parallelism. Leave out --prefill-context-parallel-size."
    if use_sparse and parallel.decode_context_parallel_size > 1:
        yield "It has no context parallelism for sparse models. Leave out --decode-context-parallel-size."
    if use_sparse and (getattr(config.model_config.hf_text_config, "index_kpool", None) or 1) > 1:
        yield f"The model's indexer picks pools of tokens (index_kpool), which we have not run. {LEAVE}"
    if name in ONLY_OURS and use_sparse:
        yield f"vLLM writes a sparse model's cache by itself, and cannot write {name}. {OTHER_CACHE}"
    if name in ONLY_OURS and (asked["use_kv_connector"] or config.cache_config.kv_offloading_size):
        yield f"A KV connector may cut pages by its own idea of a token, which is not {name}'s. {OTHER_CACHE}"
    if name in ROTATED and config.model_config.enable_sleep_mode:
        yield f"Sleep would drop the matrix that rotates {name} tokens. Leave out --enable-sleep-mode."


def _named(widths: Widths) -> str:
    return f"{widths.latent} + {widths.rotary}"


def of_layer(options: dict[str, Any]) -> Iterator[str]:
    """Takes the arguments of a layer's implementation."""
    widths, name = Widths(options["kv_lora_rank"], options["qk_rope_head_dim"]), options["kv_cache_dtype"]
    # vLLM's prefill reads earlier tokens back with a kernel that is compiled for these sizes alone.
    served = [x for x in ALL_WIDTHS if x.total in MLACommonBackend.get_supported_head_sizes()]
    if widths not in served:
        yield (
            f"A token has {_named(widths)} latent and rotary values; expected "
            f"{' or '.join(map(_named, served))}, which this vLLM's prefill can read too. {LEAVE}"
        )
    elif FORMATS[name] == "fp8_block" and widths != BLOCK_WIDTHS:
        yield f"A {name} cache holds {_named(BLOCK_WIDTHS)} values, not {_named(widths)}. {OTHER_CACHE}"
    elif FORMATS[name] == "int6" and ("int6", *widths) not in SIZED:
        yield f"An int6 cache holds 512 + 64 or 512 + 0 values, not {_named(widths)}. {OTHER_CACHE}"
    for name in LAYER_OPTIONS:
        if options.get(name) is not None:
            yield f"The model's attention uses {name}. {LEAVE}"


def of_module(layer: Any) -> Iterator[str]:
    """Some models replace vLLM's layer by one that writes and reads the cache with kernels of its own."""
    if (name := layer.kv_cache_dtype) in ONLY_OURS and type(layer) is not MLAAttention:
        yield f"The model's {type(layer).__name__} may write the cache itself, not as {name}. {OTHER_CACHE}"
