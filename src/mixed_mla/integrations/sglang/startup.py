"""What happens once a model is loaded: its layers and its cache are checked, and our kernels compiled."""

import functools
import logging
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ... import KVCache, Paged, warmup
from .arguments import NAME, WIDTHS, check_model, refuse, resolved

OWN_DRAFT_BACKEND = (
    "Give the draft model one of SGLang's back ends, with --speculative-draft-attention-backend."
)
BUDGET = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes"
SCRATCH_COPIES = 2  # one in the pool of SGLang's graphs, and one for the steps that run outside them

logger = logging.getLogger(__name__)


def _absorbed(model: torch.nn.Module) -> list[Any]:
    """The layers that attend to the cache as it is. Each has a twin for prefill, which expands the tokens."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, RadixAttention)]
    return [layer for layer in layers if (layer.head_dim, layer.v_head_dim) == (sum(WIDTHS), WIDTHS[0])]


def _check_layers(model: torch.nn.Module, cache_dtype: torch.dtype) -> None:
    if any(getattr(module, "learnable_sink_param", None) is not None for module in model.modules()):
        refuse("a model with attention sinks")
    for layer in _absorbed(model):
        if layer.logit_cap or layer.sliding_window_size > 0:
            refuse(f"layer {layer.layer_id}, which caps its logits or has a sliding window")
        if cache_dtype == torch.float8_e4m3fn and layer.k_scale is not None and (layer.k_scale != 1).any():
            refuse(
                f"an fp8 cache with this checkpoint's scale for layer {layer.layer_id}: "
                "only some of SGLang's prefill paths divide by it",
                "Pass --kv-cache-dtype bf16.",
            )


def _wrap(slots: torch.Tensor, page_size: int, model_dtype: torch.dtype) -> KVCache:
    if slots.dtype not in (model_dtype, torch.float8_e4m3fn):
        refuse(f"a {slots.dtype} cache in a {model_dtype} model", "Pass --kv-cache-dtype auto or fp8_e4m3.")
    pages = slots[: len(slots) // page_size * page_size].view(-1, page_size, sum(WIDTHS))
    # SGLang casts to fp8 with no scale.
    return KVCache(pages, scales=slots.new_ones(1, dtype=torch.float32) if slots.itemsize == 1 else None)


def caches(runner: Any) -> dict[int, KVCache]:
    """SGLang's own tensors, by layer."""
    if runner.is_draft_worker:
        check_model(runner.model_config, OWN_DRAFT_BACKEND)
    pool = runner.token_to_kv_pool
    if type(pool) is not MLATokenToKVPool:  # its subclasses encode tokens or number slots in other ways
        refuse(f"SGLang's {type(pool).__name__}; expected the plain MLATokenToKVPool")
    _check_layers(runner.model, pool.dtype)
    return {
        number: _wrap(
            pool.kv_buffer[number - pool.start_layer].view(pool.dtype), pool.page_size, runner.dtype
        )
        for number in {layer.layer_id for layer in _absorbed(runner.model)}
    }


def compile_kernels(model: torch.nn.Module, cache: KVCache, dtype: torch.dtype, server_args: Any) -> int:
    """For decode, and for a chain of drafts. Returns the bytes of scratch memory that those calls take."""
    args, device = resolved(server_args), cache.data.device
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    chain = args.speculative_num_draft_tokens if args.speculative_algorithm else 1
    heads = max(layer.tp_q_head_num for layer in _absorbed(model))  # a sharded cache gets every shard's heads
    sizes = set()
    for queries in {1, chain}:
        q = torch.empty(1, queries, heads, sum(WIDTHS), dtype=dtype, device=device)
        for form in q, (q[..., : WIDTHS[0]], q[..., WIDTHS[0] :]):
            sizes.add(warmup(form, cache, Paged(table, table[0]), return_lse=args.dcp_size > 1))
    return sum(sizes)


def _less_scratch(available: int, sizer: Any, *_: Any, **__: Any) -> int:
    """The bytes that `sizer`, SGLang's `KVCacheConfigurator`, may fill with its cache."""
    page = torch.empty(sizer.page_size, sum(WIDTHS), dtype=sizer.kv_cache_dtype, device=sizer.device)
    cache = _wrap(page, sizer.page_size, sizer.model_dtype)
    size = SCRATCH_COPIES * compile_kernels(sizer.model, cache, sizer.model_dtype, sizer.server_args)
    logger.info("%s keeps %.1f MB of scratch memory out of the cache's budget.", NAME, size / 1e6)
    return available - size


@functools.cache
def install() -> None:
    HookRegistry.register(BUDGET, _less_scratch, HookType.AFTER)
    HookRegistry.apply_hooks()
