"""Prefill over earlier tokens in MXFP4 or int6, which vLLM's kernels cannot read back. For 0.35 and later.

The chunks, the workspace and the attention are vLLM's. We only fill the workspace.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as base

from ... import KVCache, dequantize
from ...formats import Widths
from ..rotation import Rotation

PIECE = 16384  # tokens that are decoded at once, on their way to the workspace


def piece_bytes(widths: Widths, rotated: bool) -> int:
    return PIECE * (2 * widths.total * (1 + rotated) + 64)  # their values, and the index arithmetic


class Source(NamedTuple):
    cache: KVCache
    rotation: Rotation | None
    table: Tensor  # of the chunk's requests


def fill(rows: Tensor, source: Source, starts: Tensor, indptr: Tensor, owners: Tensor) -> None:
    """Request `b`'s tokens from `starts[b]` go to the rows from `indptr[b]`. `owners` has each row's `b`."""
    cache, rotation, table = source
    page_size, shifts = cache.data.shape[1], starts - indptr[:-1]
    for first in range(0, len(rows), PIECE):
        piece, requests = rows[first : first + PIECE], owners[first : first + PIECE]
        positions = shifts[requests] + torch.arange(first, first + len(piece), device=rows.device)
        slots = table[requests, positions // page_size] * page_size + positions % page_size
        tokens = dequantize(cache, slots, dtype=rows.dtype)
        piece.copy_(rotation.back(tokens) if rotation else tokens)
        del tokens  # before the next are decoded


def _local(source: Source, context: Any, chunk: Any) -> tuple[Tensor, ...]:
    rows = context.workspace[: chunk.num_context_tokens]
    fill(rows, source, chunk.starts, chunk.cu_seq_lens, chunk.token_to_seq)
    return rows[:, None].tensor_split([source.cache.latent], dim=-1)


def _from_all_ranks(source: Source, context: Any, chunk: Any, ranks: int) -> tuple[Tensor, ...]:
    """The workspace has a part for this rank's tokens, and then one for each rank's."""
    count, part = chunk.num_local_context_tokens, len(context.workspace) // (ranks + 1)
    own, every = context.workspace[:count], context.workspace[part : part + ranks * count]
    fill(own, source, chunk.starts, chunk.padded_local_cu_seq_lens, chunk.padded_local_token_to_seq)
    context.dcp_manager.kv_gather(every, own)
    return base.reorg_kvcache(
        *every[:, None].tensor_split([source.cache.latent], dim=-1),
        chunk.padded_local_seq_lens,
        chunk.local_context_lens_allranks,
        chunk.local_starts,
        chunk.num_context_tokens,
        chunk.max_seq_len,
        count,
    )


def attend(impl: Any, q: Tensor, cache: KVCache, prefill: Any, ranks: int) -> tuple[Tensor, ...]:
    """The result and the LSE of the new queries over the tokens that were cached before this step."""
    context, total = prefill.chunked_context, ()
    for chunk in context.chunks:
        own = Source(cache, impl.rotation, prefill.block_table[chunk.request_slice]), context, chunk
        latent, rotary = _local(*own) if ranks == 1 else _from_all_ranks(*own, ranks)
        expanded = impl.kv_b_proj(latent[:, 0])[0].unflatten(1, (impl.num_heads, -1))
        keys, values = expanded[..., : impl.qk_nope_head_dim], expanded[..., impl.qk_nope_head_dim :]
        partial = prefill.prefill_backend.run_prefill_context_chunk(
            chunk=chunk, q=q[chunk.token_slice], k=impl._concat_k_nope_k_pe(keys, rotary), v=values
        )
        del expanded, keys, values  # vLLM plans for one chunk's
        total = total or base.init_mla_context_partial(context, *partial, num_tokens=len(q))
        base.accumulate_mla_context_chunk(chunk, *partial, *total)
    return total
