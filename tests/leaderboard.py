"""The leaderboard task's input, for the tests of its entry points."""

from dataclasses import replace

import torch

import mixed_mla as mla
from mixed_mla.testing import make_problem

CONFIG = {
    "num_heads": 16,
    "num_kv_heads": 1,
    "qk_head_dim": 576,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "v_head_dim": 512,
    "sm_scale": 1 / 24,
}


def task(lengths, q_lens, fp8="fp8"):
    """The task's input, and the problem that each of its caches poses. The caches all differ."""
    shared = replace(make_problem("bf16", lengths, q_len=q_lens), softmax_scale=CONFIG["sm_scale"])
    formats = {"bf16": "bf16", "fp8": fp8, "mxfp4": "mxfp4"}
    caches = {
        name: mla.quantize(torch.randn(sum(lengths), 1, 576), format, backend="cpu")
        for name, format in formats.items()
    }
    scales = torch.nn.functional.pad(caches["mxfp4"].scales[:, 0], (0, 6, 0, 11), value=0xFF)
    kv_data = {
        "bf16": caches["bf16"].data,
        "fp8": (caches["fp8"].data, caches["fp8"].scales),
        "mxfp4": (caches["mxfp4"].data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)),
    }
    config = CONFIG | {"batch_size": len(lengths), "q_seq_len": max(q_lens), "kv_seq_len": max(lengths)}
    data = shared.q, kv_data, shared.q_indptr, shared.layout.tensors[0], config
    return data, {name: replace(shared, cache=cache) for name, cache in caches.items()}
