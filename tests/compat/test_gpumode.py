"""The leaderboard's entry point."""

import pytest
import torch
from leaderboard import task
from support import assert_solves

from mixed_mla.compat import gpumode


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
