"""A pool of rotated tokens in a format of ours. To SGLang it holds plain ones, in the model's dtype.

Every write is encoded and every read decoded. A slot is one row of bytes, so SGLang can still move it.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool, unwrap_write_loc
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from ... import KVCache, append, dequantize
from ...formats import Format, sized
from ..rotation import ROTATED, Rotation
from .arguments import refuse, resolved, version, widths_of

DTYPE = "sglang.srt.mem_cache.kv_cache_dtype.configure_kv_cache_dtype"
CELL = "sglang.srt.model_executor.pool_configurator.DefaultPoolConfigurator._compute_cell_size"
BUILD = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._build_mla_kv_pool"
ALIGNMENT = 16  # bytes, of a row that our kernels read


def format_of(owner: Any) -> Format | None:
    """Of a runner's or a sizer's pool, if that is one of ours."""
    name = resolved(owner.server_args).kv_cache_dtype
    return sized(ROTATED[name], *widths_of(owner.model_config)) if name in ROTATED else None


def row_bytes(format: Format) -> int:
    return format.stored_bytes + -format.stored_bytes % ALIGNMENT


def wrap(rows: Tensor, format: Format, page_size: int) -> KVCache:
    pages = rows[: len(rows) // page_size * page_size].view(-1, page_size, row_bytes(format))
    scales = pages[..., format.token_bytes : format.stored_bytes] if format.scales_apart else None
    return KVCache(pages[..., : format.token_bytes], format.name, scales=scales, latent=format.widths.latent)


class Pool(MLATokenToKVPool):
    def __init__(self, format: Format, size: int, **options: Any) -> None:
        self.format = format
        latent, rotary = format.widths
        super().__init__(size, kv_lora_rank=latent, qk_rope_head_dim=rotary, **options)
        self.rotation = Rotation(self.dtype, self.kv_buffer[0].device)
        self.caches = {
            self.start_layer + number: wrap(rows, format, self.page_size)
            for number, rows in enumerate(self.kv_buffer)
        }

    def _create_buffers(self) -> None:
        self.kv_cache_dim, self.store_dtype = row_bytes(self.format), torch.uint8
        super()._create_buffers()

    def _cache_of(self, layer: Any, override: int | None) -> KVCache:
        return self.caches[layer.layer_id if override is None else override]

    def set_mla_kv_buffer(
        self,
        layer: Any,
        loc: Any,
        cache_k_nope: Tensor,
        cache_k_rope: Tensor | None,
        layer_id_override: int | None = None,
    ) -> None:
        parts = (x if x is None else x.flatten(1) for x in (cache_k_nope, cache_k_rope))
        append(
            self._cache_of(layer, layer_id_override), self.rotation.tokens(*parts), unwrap_write_loc(loc)[0]
        )

    def set_kv_buffer(
        self, layer: Any, loc_info: Any, cache_k: Tensor, cache_v: Any, layer_id_override: int | None = None
    ) -> None:
        """The values are a part of the keys."""
        self.set_mla_kv_buffer(layer, loc_info, cache_k, None, layer_id_override)

    def get_mla_kv_buffer(
        self,
        layer: Any,
        loc: Tensor,
        dst_dtype: torch.dtype | None = None,
        layer_id_override: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = self.rotation.back(
            dequantize(self._cache_of(layer, layer_id_override), loc, dtype=self.dtype)
        )
        latent, rotary = tokens[:, None].to(dst_dtype or self.dtype).tensor_split([self.kv_lora_rank], dim=2)
        absent = not self.qk_rope_head_dim and version() != "0.5.17"
        return latent.contiguous(), None if absent else rotary.contiguous()

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """A decoded copy of the whole layer. Only the torch_native prefill needs one."""
        return self.rotation.back(dequantize(self.caches[layer_id], dtype=self.dtype).flatten(0, 1))[:, None]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self.get_key_buffer(layer_id)[..., : self.kv_lora_rank]


def expand_every_prefix(model: torch.nn.Module) -> None:
    """Prefill then gathers each prefix. For a short one it would otherwise call `get_key_buffer`."""
    for module in model.modules():
        if hasattr(module, "chunked_prefix_cache_threshold"):
            vars(module)["chunked_prefix_cache_threshold"] = 0


def _dtype(original: Callable[..., Any], **given: Any) -> Any:
    """Not by way of "auto", for which a checkpoint may ask for fp8."""
    return (
        ("auto", given["model_dtype"])
        if given["server_args_kv_cache_dtype"] in ROTATED
        else original(**given)
    )


def _cell(size: int, _: Any, kvc: Any, *__: Any, **___: Any) -> int:
    """The bytes of a slot in all layers, from those of plain tokens."""
    format = format_of(kvc)
    return size * row_bytes(format) // (format.widths.total * kvc.model_dtype.itemsize) if format else size


def _build(original: Callable[..., Any], sizer: Any, *, max_total_num_tokens: int, **more: Any) -> Any:
    if (format := format_of(sizer)) is None:
        return original(sizer, max_total_num_tokens=max_total_num_tokens, **more)
    if sizer.post_capture_kv_active:
        refuse(
            f"a cache of {format.name} that is sized after capture",
            "Unset SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.",
        )
    layers = sizer.layer_info
    return Pool(
        format,
        max_total_num_tokens,
        page_size=sizer.pool_page_size,
        dtype=sizer.model_dtype,
        layer_num=layers.num_effective_layers,
        device=sizer.device,
        enable_memory_saver=resolved(sizer.server_args).enable_memory_saver,
        start_layer=layers.start_layer,
        end_layer=layers.end_layer,
    )


def add_hooks() -> None:
    HookRegistry.register(DTYPE, _dtype, HookType.AROUND)
    HookRegistry.register(CELL, _cell, HookType.AFTER)
    HookRegistry.register(BUILD, _build, HookType.AROUND)
