"""The back end for models whose queries see the tokens that an indexer picks: DeepSeek-V3.2 and GLM-5.

The indexer is vLLM's. So is the prefill of a request so short that it picks every token.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from ... import Sparse
from . import common
from .caches import Pair
from .startup import MOST_QUERIES


class Builder(base.SparseMLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    metadata_cls = getattr(base, "SparseMLACommonMetadata", SimpleNamespace)  # 0.26 has no such class

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_QUERIES, supports_spec_as_decode=True)
        common.finish_startup(self, layer_names)


class Impl(common.Impl, base.SparseMLACommonImpl):
    def forward_mqa(
        self, q: Tensor | Pair, kv_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        q = self.as_pair(q)
        positions = self.topk_indices_buffer[: q[0].shape[0]]
        slots, counts = triton_convert_req_index_to_global_index(
            attn_metadata.req_id_per_token[: q[0].shape[0]],
            attn_metadata.block_table,
            positions,
            BLOCK_SIZE=kv_cache.shape[1],
            NUM_TOPK_TOKENS=positions.shape[1],
            return_valid_counts=True,  # a short list has its -1 at the end
        )
        return self.attend(q, kv_cache, Sparse(slots, counts), layer)


class Backend(common.Backend):
    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]  # as the indexer's

    @classmethod
    def is_sparse(cls) -> bool:
        return True
