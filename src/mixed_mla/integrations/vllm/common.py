"""What the dense and the sparse back end share. Each class goes ahead of vLLM's own among the bases."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend

from ... import KVCache, append, decode
from ...formats import Widths
from ...layouts import Layout
from ..rotation import ROTATED, Rotation
from . import NAME, refusals, register, startup
from .caches import FORMATS, ONLY_OURS, Pair, parts, row_width, wrap

logger = init_logger("vllm.mixed_mla")  # only vLLM's own loggers are printed


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = list(FORMATS)

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Any: `refusals.of_layer` sees a token's two parts, and can say more."""
        return []

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The form of a call is chosen from the host's counts of queries."""
        return False

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        refusals.refuse(refusals.of_engine(get_current_vllm_config(), **asked))
        reasons = super().validate_configuration(**asked)
        refusals.refuse(f"vLLM reports: {reason}. Turn that off. Or: {refusals.LEAVE}" for reason in reasons)
        return []

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """From 0.35. vLLM knows the size of a token in its own types of cache alone."""
        if (name := getattr(spec, "cache_dtype_str", None)) in ROTATED:
            return replace(spec, state_content_bytes=row_width(name, spec.head_size))
        return super().customize_spec(spec)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Only 0.26 asks."""
        return num_blocks, block_size, row_width(cache_dtype_str, head_size)


def _adjust(config: Any, cache: str) -> None:
    drafts, passes = config.speculative_config, config.compilation_config.pass_config
    if drafts and drafts.method == "mtp" and drafts.attention_backend is None:
        drafts.attention_backend = register()  # 0.26 would choose another for the MTP layer
    if passes.fuse_rope_kvcache_cat_mla and cache in ("fp8_ds_mla", *ONLY_OURS):
        logger.warning("fuse_rope_kvcache_cat_mla is turned off: its kernel cannot write a %s cache.", cache)
        passes.fuse_rope_kvcache_cat_mla = False


class Impl:
    """One for each layer."""

    is_sparse: ClassVar[bool]
    scale: float
    kv_cache_dtype: str
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        refusals.refuse(refusals.of_layer(options))
        super().__init__(**options)
        self.supports_quant_query_input = False  # a 16-bit query is more exact, and spares a kernel
        config = get_current_vllm_config()
        ranks = config.parallel_config.decode_context_parallel_size
        self.form = startup.Form(
            cache=self.kv_cache_dtype,
            widths=Widths(options["kv_lora_rank"], options["qk_rope_head_dim"]),
            dtype=torch.get_default_dtype(),  # the model's, while it loads
            device=config.device_config.device,
            heads=options["num_heads"] * ranks,  # each rank gets the queries of all
            sparse=self.is_sparse,
            return_lse=ranks > 1,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )
        self.rotation = (
            Rotation(self.form.dtype, self.form.device) if self.kv_cache_dtype in ROTATED else None
        )
        _adjust(config, self.kv_cache_dtype)
        self.scratch_bytes = startup.scratch_bytes(self.form, config.cache_config.block_size)
        startup.hold_scratch(self.form, self.scratch_bytes)

    def reserve_workspace(self) -> None:
        """0.35 calls this in the run that it measures, whose peak it keeps room for."""
        startup.release_scratch()
        torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.form.device)

    def wrap(self, pages: Tensor, scale: Tensor) -> KVCache:
        return wrap(pages, self.kv_cache_dtype, scale, self.form.widths)

    def as_pair(self, q: Tensor | Pair) -> Pair:
        latent = self.form.widths.latent
        return (q[..., :latent], q[..., latent:]) if isinstance(q, Tensor) else q

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if kv_cache.numel():  # there is none yet while vLLM measures its memory
            count = slot_mapping.shape[0]  # a piecewise graph pads the rows, and not the slots
            join = self.rotation.tokens if self.rotation else parts
            tokens = join(kv_c_normed[:count], k_pe[:count].flatten(1))
            append(wrap(kv_cache, kv_cache_dtype, k_scale, self.form.widths), tokens, slot_mapping)

    def attend(
        self, q: Pair, pages: Tensor, layout: Layout, layer: Any, **options: Any
    ) -> tuple[Tensor, Any]:
        """The result, and the LSE or None."""
        form, cache = self.form, self.wrap(pages, layer._k_scale)
        options |= {"return_lse": form.return_lse, "batch_invariant": form.batch_invariant}
        if self.rotation:
            q = self.as_pair(self.rotation.queries(*q))
        result = decode(parts(*q), cache, layout, softmax_scale=self.scale, **options)
        out, lse = result if form.return_lse else (result, None)
        return self.rotation.back(out) if self.rotation else out, lse


def finish_startup(builder: Any, layer_names: list[str]) -> None:
    """vLLM makes its builders once it has measured its memory, and knows the size of a page."""
    for name in layer_names:
        layer = builder.vllm_config.compilation_config.static_forward_context[name]
        refusals.refuse(refusals.of_module(layer))
        startup.compile_kernels(
            layer.impl.form, builder.kv_cache_spec.block_size, builder.reorder_batch_threshold
        )
    startup.release_scratch()
    logger.info_once("mixed-mla serves MLA decode, over a cache of type %s.", layer.kv_cache_dtype)
