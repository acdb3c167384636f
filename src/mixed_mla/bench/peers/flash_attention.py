"""FlashAttention-3, as vLLM or its authors build it. Its keys are the rotary part; `qv` meets the rest."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...data.facts import architecture
from ...formats import LATENT, ROTARY
from ...testing import Problem
from .pages import PAGE, Attend, Pages, four_axes

SPLITS = 0, 1, 2, 4, 8, 16, 32  # the most for a request. With 0 it chooses, and vLLM's graphs have 32


def runs_on(device: torch.device) -> bool:
    """On another card, its planning kernel can end the process."""
    return architecture(device) == "sm_90"


def dense(module: Any, splits: int, problem: Problem, pages: Pages) -> Attend:
    q = four_axes(problem.q)
    (batch, q_len, heads, _), longest = q.shape, pages.table.shape[1] * PAGE
    q_latent, q_rotary = q.flatten(0, 1).split([LATENT, ROTARY], -1)
    options = {
        "cu_seqlens_q": torch.arange(batch + 1, dtype=torch.int32, device=q.device) * q_len,
        "max_seqlen_q": q_len,
        "causal": True,
        "num_splits": splits,
    }
    plan = module.get_scheduler_metadata(
        batch_size=batch,
        max_seqlen_k=longest,
        num_heads_q=heads,
        num_heads_kv=1,
        headdim=ROTARY,
        headdim_v=LATENT,
        cache_seqlens=pages.lengths,
        qkv_dtype=q.dtype,
        page_size=PAGE,
        **options,
    )
    if module.__name__.startswith("vllm"):
        run = partial(
            module.flash_attn_varlen_func,
            q_v=q_latent,
            max_seqlen_k=longest,
            seqused_k=pages.lengths,
            block_table=pages.table,
            fa_version=3,
        )
    else:
        run = partial(
            module.flash_attn_with_kvcache, qv=q_latent, cache_seqlens=pages.lengths, page_table=pages.table
        )

    def attend(data: Tensor) -> Tensor:
        latent, rotary = data[:, :, None].split([LATENT, ROTARY], -1)
        return run(
            q_rotary, rotary, latent, softmax_scale=problem.softmax_scale, scheduler_metadata=plan, **options
        )

    return attend
