"""What happens once a model is loaded: its layers and its cache are checked, and our kernels compiled."""

import functools
import logging
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool, MLATokenToKVPoolFP4
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ... import KVCache, Paged, warmup
from ...formats import Widths, sized
from . import pool as own_pool
from . import small
from .arguments import NAME, branches, check_model, refuse, resolved, widths_of

OWN_DRAFT_BACKEND = (
    "Give the draft model one of SGLang's back ends, with --speculative-draft-attention-backend."
)
BUDGET = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes"
SCRATCH_COPIES = 2  # one in the pool of SGLang's graphs, and one for the steps that run outside them

logger = logging.getLogger(__name__)


def _absorbed(model: torch.nn.Module, widths: Widths) -> list[Any]:
    """The layers that attend to the cache as it is. Each has a twin for prefill, which expands the tokens."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, RadixAttention)]
    return [layer for layer in layers if (layer.head_dim, layer.v_head_dim) == (widths.total, widths.latent)]


def _check_layers(model: torch.nn.Module, widths: Widths, cache_dtype: torch.dtype) -> None:
    if any(getattr(module, "learnable_sink_param", None) is not None for module in model.modules()):
        refuse("a model with attention sinks")
    for layer in _absorbed(model, widths):
        if layer.logit_cap or layer.sliding_window_size > 0:
            refuse(f"layer {layer.layer_id}, which caps its logits or has a sliding window")
        if cache_dtype == torch.float8_e4m3fn and layer.k_scale is not None and (layer.k_scale != 1).any():
            refuse(
                f"an fp8 cache with this checkpoint's scale for layer {layer.layer_id}: "
                "only some of SGLang's prefill paths divide by it",
                "Pass --kv-cache-dtype bf16.",
            )


def _check_modules(model: torch.nn.Module, widths: Widths, cache: str) -> None:
    """We have read every way in which DeepSeek's module reaches the pool, and no other module's."""
    layers = set(_absorbed(model, widths))
    for module in model.modules():
        if (name := type(module).__name__) != "DeepseekV2AttentionMLA" and not layers.isdisjoint(
            module.children()
        ):
            refuse(
                f"a cache of {cache} for {name}, which may read or write it by itself",
                f"Instead, {small.OTHER_CACHE}",
            )


def _wrap_fp4(codes: torch.Tensor, scales: torch.Tensor, widths: Widths, page_size: int) -> KVCache:
    pages = codes[: len(codes) // page_size * page_size].view(-1, page_size, widths.total // 2)
    return KVCache(pages, "mxfp4_16", scales=scales, latent=widths.latent)


def _wrap(slots: torch.Tensor, widths: Widths, page_size: int, model_dtype: torch.dtype) -> KVCache:
    if slots.dtype not in (model_dtype, torch.float8_e4m3fn):
        refuse(f"a {slots.dtype} cache in a {model_dtype} model", "Pass --kv-cache-dtype auto or fp8_e4m3.")
    pages = slots[: len(slots) // page_size * page_size].view(-1, page_size, widths.total)
    scale = slots.new_ones(1, dtype=torch.float32) if slots.itemsize == 1 else None  # SGLang only casts
    return KVCache(pages, scales=scale, latent=widths.latent)


def caches(runner: Any) -> dict[int, KVCache]:
    """The pool's own tensors, by layer."""
    if runner.is_draft_worker:
        check_model(runner.model_config, OWN_DRAFT_BACKEND)
    pool, widths = runner.token_to_kv_pool, widths_of(runner.model_config)
    name = resolved(runner.server_args).kv_cache_dtype
    kind = (
        MLATokenToKVPoolFP4
        if name == small.FP4
        else own_pool.Pool
        if name in small.NAMES
        else MLATokenToKVPool
    )
    if type(pool) is not kind:  # other subclasses encode tokens or number slots in other ways
        refuse(f"SGLang's {type(pool).__name__}; expected the plain {kind.__name__}")
    _check_layers(runner.model, widths, pool.dtype)
    if name in small.NAMES:
        _check_modules(runner.model, widths, name)
    if isinstance(pool, own_pool.Pool):
        own_pool.expand_every_prefix(runner.model)
        return pool.caches

    def wrapped(index: int) -> KVCache:
        if name == small.FP4:
            return _wrap_fp4(pool.kv_buffer[index], pool.kv_scale_buffer[index], widths, pool.page_size)
        return _wrap(pool.kv_buffer[index].view(pool.dtype), widths, pool.page_size, runner.dtype)

    return {x.layer_id: wrapped(x.layer_id - pool.start_layer) for x in _absorbed(runner.model, widths)}


def compile_kernels(owner: Any, cache: KVCache, dtype: torch.dtype) -> int:
    """For decode and drafts, in the model of a runner or a sizer. Returns their bytes of scratch memory."""
    args, widths, device = resolved(owner.server_args), widths_of(owner.model_config), cache.data.device
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    drafts = args.speculative_num_draft_tokens if args.speculative_algorithm else 1
    calls: list[tuple[int, torch.Tensor | None]] = [(queries, None) for queries in {1, drafts}]
    if branches(args) > 1:  # a draft model still takes in what was accepted as a chain
        calls.append((drafts, table.new_empty(1, drafts, drafts, dtype=torch.bool)))
    # A sharded cache gets every shard's heads.
    heads = max(layer.tp_q_head_num for layer in _absorbed(owner.model, widths))
    sizes = set()
    for queries, mask in calls:
        q = torch.empty(1, queries, heads, widths.total, dtype=dtype, device=device)
        pair = q[..., : widths.latent], q[..., widths.latent :]
        for form in (q, pair) if widths.rotary else (q,):
            sizes.add(warmup(form, cache, Paged(table, table[0]), return_lse=args.dcp_size > 1, mask=mask))
    return sum(sizes)


def _sample(sizer: Any) -> KVCache:
    """A page in the form that the pool will have."""
    widths, size = widths_of(sizer.model_config), sizer.page_size
    rows = functools.partial(torch.empty, size, dtype=torch.uint8, device=sizer.device)
    if format := own_pool.format_of(sizer):
        return own_pool.wrap(rows(own_pool.row_bytes(format)), format, size)
    if resolved(sizer.server_args).kv_cache_dtype == small.FP4:
        format = sized("mxfp4_16", *widths)
        return _wrap_fp4(rows(format.token_bytes), rows(format.scale_bytes), widths, size)
    return _wrap(rows(widths.total, dtype=sizer.kv_cache_dtype), widths, size, sizer.model_dtype)


def _less_scratch(available: int, sizer: Any, *_: Any, **__: Any) -> int:
    """The bytes that `sizer`, SGLang's `KVCacheConfigurator`, may fill with its cache."""
    size = SCRATCH_COPIES * compile_kernels(sizer, _sample(sizer), sizer.model_dtype)
    logger.info("%s keeps %.1f MB of scratch memory out of the cache's budget.", NAME, size / 1e6)
    return available - size


@functools.cache
def install() -> None:
    HookRegistry.register(BUDGET, _less_scratch, HookType.AFTER)
    own_pool.add_hooks()
    HookRegistry.apply_hooks()
