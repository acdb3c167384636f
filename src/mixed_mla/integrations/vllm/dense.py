"""The back end for models whose queries see every earlier token. Prefill is inherited."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from ... import Paged
from . import common, readback
from .caches import ONLY_OURS, Pair
from .shards import Shard
from .startup import MOST_QUERIES


@dataclass
class Step(base.MLACommonDecodeMetadata):
    """What a step's layers share. Its tensors keep their addresses, so a graph sees each step's values."""

    layout: Paged
    q_len: int  # of each request in the layout, or 0 where they differ
    q_indptr: Tensor


def even_count(starts: list[int], rows: int) -> int:
    """The queries of each request, if `[requests, count]` is a view of the rows, and otherwise 0.

    The requests that pad a graph come last. They have rows, but no queries and no tokens.
    """
    count, requests = starts[1], len(starts) - 1
    even = count and rows == requests * count and starts[-1] % count == 0
    return count if even and starts == [min(row, starts[-1]) for row in range(0, rows + 1, count)] else 0


class Builder(base.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = base.QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        # A shard keeps a row of the table for each query, so it takes only one and the drafts that vLLM adds.
        sharded = vllm_config.parallel_config.decode_context_parallel_size > 1
        self.reorder_batch_threshold = 1 if sharded else MOST_QUERIES
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)
        # A row's bits depend on the form of the call, so that must not follow the batch.
        self.always_packed = envs.VLLM_BATCH_INVARIANT
        if self.dcp_world_size > 1:
            most = vllm_config.scheduler_config.max_num_seqs * self.reorder_batch_threshold
            most = max(most, vllm_config.compilation_config.max_cudagraph_capture_size or 0)
            rank = get_dcp_group().rank_in_group
            self.shard = Shard(rank, self.dcp_world_size, self.cp_kv_cache_interleave_size, most)
        common.finish_startup(self, layer_names)

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **longest: int,  # of lengths and of queries, which a decode call does not need
    ) -> Step:
        table, q_indptr, whole = block_table_tensor, query_start_loc_device, dcp_tot_seq_lens_device
        q_len = even_count(query_start_loc_cpu.tolist(), num_decode_tokens)
        if whole is not None and (q_len != 1 or self.always_packed):
            layout, q_len = self.shard.by_query(table, whole, q_indptr, num_decode_tokens), 1
        else:
            layout, q_len = Paged(table, seq_lens_device), 0 if self.always_packed else q_len
        return Step(table, seq_lens_device, whole, layout, q_len, q_indptr)


class Impl(common.Impl, base.MLACommonImpl):
    can_return_lse_for_decode = supports_dcp = True

    def forward_mqa(
        self, q: Tensor | Pair, kv_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        (latent, rotary), step = self.as_pair(q), attn_metadata.decode
        if step.q_len == 1:
            return self.attend((latent, rotary), kv_cache, step.layout, layer)
        if step.q_len:
            by_request = latent.unflatten(0, (-1, step.q_len)), rotary.unflatten(0, (-1, step.q_len))
            out, lse = self.attend(by_request, kv_cache, step.layout, layer)
            return out.flatten(0, 1), None if lse is None else lse.flatten(0, 1)
        out = latent.new_zeros(latent.shape)  # rows of no request are not written
        return self.attend((latent, rotary), kv_cache, step.layout, layer, q_indptr=step.q_indptr, out=out)

    def _compute_prefill_context(self, q: Tensor, pages: Tensor, metadata: Any, k_scale: Tensor) -> Any:
        if self.kv_cache_dtype not in ONLY_OURS:
            return super()._compute_prefill_context(q, pages, metadata, k_scale)
        return readback.attend(self, q, self.wrap(pages, k_scale), metadata.prefill, ranks=1)

    def _context_parallel_compute_prefill_context(
        self, q: Tensor, pages: Tensor, metadata: Any, k_scale: Tensor, dcp_world_size: int, **more: Any
    ) -> Any:
        if self.kv_cache_dtype not in ONLY_OURS:
            inherited = super()._context_parallel_compute_prefill_context
            return inherited(q, pages, metadata, k_scale, dcp_world_size, **more)
        return readback.attend(
            self, q, self.wrap(pages, k_scale), metadata.prefill, ranks=dcp_world_size, **more
        )


class Backend(common.Backend):
    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
