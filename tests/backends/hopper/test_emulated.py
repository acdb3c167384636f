"""The kernels' own source on a CPU: schedules, merges and decoding. `pytest --emulate` runs every test so."""

import shutil
from dataclasses import replace

import pytest
import torch
from emulator import Card
from support import EMULATED, assert_same_bits, assert_solves, spread, with_tensors

import mixed_mla as mla
from mixed_mla.testing import make_problem

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

KERNELS = [
    ("bf16", "ragged", 16),
    ("fp16", "sparse", 64),
    ("fp8", "paged", 32),
    ("fp8_fnuz", "page_list", 16),
    ("fp8_block", "sparse", 128),
    ("mxfp4", "ragged", 16),
    ("mxfp4", "paged", 64),
    ("int6", "paged", 16),
]
SCHEDULES = {"teams": [300, 300], "line": [700, 0, 65, 130], "one_request": [900], "many": [70, 1, 9] * 5}


@pytest.mark.parametrize(("format", "layout", "heads"), KERNELS)
def test_each_schedule_gives_the_same_bits_however_few_blocks_run_at_once(format, layout, heads):
    for lengths in SCHEDULES.values():
        problem, outs = make_problem(format, lengths, layout=layout, heads=heads, score_std=8), []
        for resident in 6, 1:
            with Card(sms=6, resident=resident).plugged_in():
                outs.append(EMULATED.check(problem)[0])
        assert_same_bits(*outs)


@pytest.mark.parametrize("score_std", [1, 4, 100])
def test_upright_weights_are_made_again_when_they_outgrow_fp16(score_std):
    problem = make_problem("fp16", [700], layout="sparse", heads=64, score_std=score_std)
    with Card().plugged_in():
        EMULATED.check(problem, batch_invariant=True)


@pytest.mark.parametrize(
    ("format", "layout", "heads"),
    [("bf16", "ragged", 16), ("fp16", "sparse", 50), ("mxfp4", "ragged", 16), ("fp8", "paged", 50)],
)
def test_an_fp8_query_is_widened(format, layout, heads):
    problem = make_problem(format, [130, 9], layout=layout, heads=heads)
    q = problem.q.to(torch.float8_e4m3fn)
    with Card().plugged_in():
        results = EMULATED.decode(replace(problem, q=q), q_scale=torch.tensor(0.5))
    assert_solves(replace(problem, q=q.double() * 0.5), *results)


@pytest.mark.parametrize("score_std", [1, 8, 100])
@pytest.mark.parametrize("outlier", [1, 2.0**40, 2.0**-40, torch.inf])
def test_rows_over_fp8_share_a_gain_unless_one_is_too_large(score_std, outlier):
    problem = make_problem("fp8", [330] * 6, layout="paged", heads=50, score_std=score_std)
    problem.q[0, 7] *= outlier
    with Card().plugged_in():
        out, lse = EMULATED.decode(problem)
    others = torch.arange(50) != (7 if outlier == torch.inf else -1)
    assert_solves(replace(problem, q=problem.q[:, others]), out[:, others], lse[:, others])


@pytest.mark.parametrize(("gap", "start"), [(0, 15), (1, 3), (6, 0), (30, 7), (31, 1)])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp4_16"])
def test_whole_mxfp4_tiles_take_scales_of_any_stride(format, gap, start):
    problem = make_problem(format, [200, 129])
    cache = with_tensors(problem.cache, scales=spread(problem.cache.scales, gap, start))
    with Card().plugged_in():
        EMULATED.check(problem, cache=cache)


@pytest.mark.parametrize("length", [1, 67, 128], ids=["one_token", "part_of_a_tile", "whole_tiles"])
@pytest.mark.parametrize(("gap", "start"), [(0, 0), (0, 1), (0, 15), (1, 3), (6, 0), (40, 7)])
@pytest.mark.parametrize(("format", "count"), [("mxfp4", 18), ("mxfp4_16", 36)])
def test_no_copy_passes_the_last_mxfp4_scale(format, count, length, gap, start):
    problem = make_problem(format, [length])
    scales = spread(problem.cache.scales[:length], gap, start)
    cache = mla.KVCache(problem.cache.data[:length], format, scales=scales)
    with Card(end=scales[-1].data_ptr() + count).plugged_in():
        out = mla.decode(
            problem.q, cache, problem.layout, softmax_scale=problem.softmax_scale, backend="hopper"
        )
    assert_solves(problem, out)
