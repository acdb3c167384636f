"""The leaderboard's entry point."""

from dataclasses import replace

import pytest
import torch
from support import assert_solves

import mixed_mla as mla
from mixed_mla.compat import gpumode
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
    data = shared.q, kv_data, shared.q_indptr, shared.layout._tensors[0], config
    return data, {name: replace(shared, cache=cache) for name, cache in caches.items()}


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize(
    ("lengths", "q_lens"),
    [
        ([256] * 4, [1] * 4),
        ([70, 0, 9], [1] * 3),
        ([70, 9], [4, 4]),
        ([70, 5, 9], [2, 0, 1]),
        ([70, 9], [0, 1]),
    ],
    ids=["even", "ragged", "four_queries", "uneven_queries", "a_missing_query"],
)
def test_each_entry_point_reads_its_own_cache(target, format, lengths, q_lens):
    data, problems = task(lengths, q_lens)
    out = gpumode.make_kernel(format, backend=target.backend)(target.put(data))
    assert out.dtype == torch.bfloat16
    assert_solves(problems[format], out)


@pytest.mark.parametrize("flavour", ["fp8", "fp8_fnuz"])
def test_custom_kernel_reads_the_fp8_cache_in_either_flavour(target, flavour):
    data, problems = task([70, 9], [1, 1], flavour)
    assert_solves(problems["fp8"], gpumode.custom_kernel(target.put(data)))


def test_new_lengths_with_the_same_total_are_seen(target):
    kernel = gpumode.make_kernel("fp8", backend=target.backend)
    for lengths in [100, 100], [193, 7]:
        data, problems = task(lengths, [1, 1])
        assert_solves(problems["fp8"], kernel(target.put(data)))


def test_a_format_that_the_task_lacks_is_refused():
    with pytest.raises(ValueError, match="format is 'fp16'"):
        gpumode.make_kernel("fp16")


@pytest.mark.parametrize(
    "name", ["num_kv_heads", "qk_head_dim", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim"]
)
def test_a_config_for_another_model_is_refused(name):
    data, _ = task([9], [1])
    data[-1][name] *= 2
    with pytest.raises(ValueError, match=name):
        gpumode.custom_kernel(data)
