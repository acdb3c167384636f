"""vLLM's CPU worker, with plain torch in place of those of vLLM's CUDA kernels that MLA needs."""

from itertools import pairwise

import torch
from picking import picked
from triton.runtime.interpreter import InterpretedFunction
from vllm import _custom_ops as ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

WORKSPACE = 256  # tokens: so few that short prompts are read back in several chunks


class Prefill(MLAPrefillBackend):
    @staticmethod
    def get_name():
        return "TORCH"

    def attend(self, q, k, v, q_indptr, k_indptr, causal):
        out, lse = v.new_zeros(len(q), *v.shape[1:]), torch.empty(q.shape[1], len(q))
        for rows, tokens in zip(pairwise(q_indptr.tolist()), pairwise(k_indptr.tolist()), strict=True):
            rows, tokens = slice(*rows), slice(*tokens)
            scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[tokens].float()) * self.scale
            if causal:
                scores += torch.full_like(scores, -torch.inf).triu(1)
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[tokens].float())
            lse[:, rows] = scores.logsumexp(-1)
        return out, lse

    def run_prefill_new_tokens(self, q, k, v, return_softmax_lse, out=None, output_scale=None):
        indptr = self._prefill_metadata.query_start_loc
        out, lse = self.attend(q, k, v, indptr, indptr, causal=True)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(self, q, k, v, chunk=None, chunk_idx=None):
        if chunk:
            return self.attend(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, causal=False)
        own = self._prefill_metadata  # 0.26
        return self.attend(
            q, k, v, own.query_start_loc, own.chunked_context.cu_seq_lens[chunk_idx], causal=False
        )


def merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None, **hints):
    """vLLM has a Triton kernel for this, but the interpreter takes seconds over it."""
    lses = torch.stack([prefix_lse, suffix_lse])
    weights = lses.softmax(0).nan_to_num().transpose(1, 2)[..., None]
    output.copy_(weights[0] * prefix_output + weights[1] * suffix_output)
    if output_lse is not None:
        output_lse.copy_(lses.logsumexp(0))


def gather(
    src_cache, dst, block_table, seq_starts, cu_seq_lens=None, workspace_starts=None, scale=1.0, **hints
):
    """Decodes the bytes by vLLM's account of them, so it also checks those that we wrote."""
    indptr, size = workspace_starts if cu_seq_lens is None else cu_seq_lens, src_cache.shape[1]
    for pages, start, (first, last) in zip(block_table, seq_starts, pairwise(indptr.tolist()), strict=True):
        positions = start + torch.arange(last - first)
        rows = src_cache.view(torch.uint8)[pages[positions // size], positions % size]
        if rows.shape[1] == 656:
            codes, scales = rows[:, :512].view(torch.float8_e4m3fn), rows[:, 512:528].view(torch.float32)
            dst[first:last, :512] = codes.float() * scales.repeat_interleave(128, 1)
            dst[first:last, 512:] = rows[:, 528:].view(torch.bfloat16)
        else:
            dst[first:last] = rows.view(src_cache.dtype).float() * (scale if src_cache.itemsize == 1 else 1)


def index(self, hidden_states, qr, positions, rotary_emb):
    self.topk_indices_buffer[: len(positions)] = picked(positions, self.topk_tokens)


class NoCpu:
    """The platform, to code that would otherwise take a path for CPUs that no GPU takes."""

    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return (lambda: False) if name == "is_cpu" else getattr(self.platform, name)


def rope_or_none(width, *given, make=deepseek_v2.get_rope, **options):
    """vLLM's models with no rotary part give their layers None. Its DeepSeek has no such case."""
    return make(width, *given, **options) if width else None


def unpinned(make):
    return lambda *sizes, pin_memory=False, **options: make(*sizes, **options)


class Worker(CPUWorker):
    def __init__(self, *given, **options):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.silu_and_mul = None  # 0.26 looks it up, and does not call it
        torch.empty, torch.zeros = unpinned(torch.empty), unpinned(torch.zeros)
        ops.gather_and_maybe_dequant_cache = ops.cp_gather_cache = gather
        ops.cp_gather_and_upconvert_fp8_kv_cache = gather
        mla_attention.get_mla_prefill_backend = lambda config: Prefill
        mla_attention.merge_attn_states = merge
        mla_attention.mask_empty_context = lambda *given: None  # `Prefill` gives such rows -inf already
        mla_attention.current_platform = NoCpu(mla_attention.current_platform)
        builder = mla_attention.MLACommonMetadataBuilder
        builder.determine_chunked_prefill_workspace_size = staticmethod(lambda config: WORKSPACE)
        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
        InterpretedFunction.constexprs = ()  # counted for a replay that only a compiled kernel takes
        deepseek_v2.Indexer.forward, deepseek_v2.get_rope = index, rope_or_none
        indexer.DeepseekV32IndexerMetadataBuilder.build = lambda *given, **options: None
        super().__init__(*given, **options)
