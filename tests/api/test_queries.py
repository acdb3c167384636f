"""Heads, several queries to a request, causal masks, and the dtypes of q."""

from dataclasses import replace

import pytest
import torch
from support import (
    UNWRITTEN,
    assert_close,
    assert_solves,
    dense_layouts,
    every_format,
    every_layout,
    ints,
    pair,
    values_of,
)

from mixed_mla.testing import make_problem


@every_format
@every_layout
@pytest.mark.parametrize("heads", [4, 8, 12, 32, 96, 128])
def test_head_counts(target, format, layout, heads):
    target.check(make_problem(format, [140, 5], layout=layout, heads=heads))


@pytest.mark.parametrize(
    ("heads", "q_len"), [(1, 1), (1, 16), (17, 1), (21, 3), (65, 1), (127, 2), (128, 16)]
)
def test_rows_that_fill_no_whole_tile_and_the_most_rows(target, heads, q_len):
    target.check(make_problem("fp8", [200, 20], layout="paged", heads=heads, q_len=q_len))


@every_format
@dense_layouts
def test_a_split_that_some_queries_cannot_see(target, format, layout):
    target.check(make_problem(format, [260], layout=layout, heads=16, q_len=8))


@every_format
@dense_layouts
@pytest.mark.parametrize("q_len", [2, 3, 4])
def test_the_last_query_sees_all_and_each_earlier_one_a_token_fewer(target, format, layout, q_len):
    lengths = [65, q_len, q_len - 1, 1]
    problem = make_problem(format, lengths, layout=layout, q_len=q_len)
    target.check(problem)
    # With a query of zeros every visible token weighs the same, and the LSE counts them.
    _, lse = target.decode(replace(problem, q=torch.zeros_like(problem.q)))
    seen = [[max(length - q_len + i + 1, 0) for i in range(q_len)] for length in lengths]
    assert torch.equal(lse.exp().round().int(), ints(seen)[..., None].expand_as(lse))


@every_format
@dense_layouts
def test_without_a_causal_mask_every_query_sees_all(target, format, layout):
    target.check(make_problem(format, [130, 2, 0], layout=layout, q_len=5, causal=False))


@every_format
def test_a_dominant_token_is_hidden_from_earlier_queries(target, format):
    problem = make_problem(format, [129], q_len=2)
    last = values_of(problem.cache, problem.slots[0][-1:])
    problem.q[:] = last * 100
    out, _ = target.check(problem)
    assert_close(out[0, 1], last[:, :512].expand(16, -1))


@every_format
@dense_layouts
@pytest.mark.parametrize("causal", [True, False])
def test_packed_queries_differ_in_number_by_request(target, format, layout, causal):
    lengths, q_lens = [9, 200, 64, 2, 0, 33, 5], [0, 3, 16, 4, 2, 1, 0]
    target.check(make_problem(format, lengths, layout=layout, q_len=q_lens, causal=causal))


@pytest.mark.parametrize("heads", [1, 12, 128])
def test_one_packed_request_holds_nearly_all_the_queries(target, heads):
    target.check(make_problem("bf16", [40, 300, *[7] * 9], q_len=[0, 16, *[0] * 8, 1], heads=heads))


def test_packed_rows_of_no_request_are_not_written(target):
    problem = make_problem("bf16", [100, 30], q_len=[2, 3])
    padded = torch.nn.functional.pad(problem.q, (0, 0, 0, 0, 1, 2), value=torch.nan)
    out, lse = target.decode(replace(problem, q=padded, q_indptr=problem.q_indptr + 1), fill=UNWRITTEN)
    assert_solves(problem, out[1:6], lse[1:6])
    assert (out[[0, 6, 7]] == UNWRITTEN).all()


@every_layout
@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz", "mxfp4"])
@pytest.mark.parametrize("heads", [16, 128])
def test_an_fp16_query_gives_an_fp16_result(target, format, layout, heads):
    problem = make_problem(format, [140, 5], layout=layout, heads=heads, score_std=30)
    out, _ = target.check(replace(problem, q=torch.randn(problem.q.shape).half()))
    assert out.dtype == torch.float16


@every_format
@pytest.mark.parametrize("flavour", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
@pytest.mark.parametrize(("heads", "form"), [(16, torch.clone), (128, pair)], ids=["whole", "pair"])
def test_an_fp8_query_is_multiplied_by_its_scale_as_read_at_each_call(target, format, flavour, heads, form):
    problem = make_problem(format, [140, 5], layout="paged", heads=heads, q_len=2)
    q = (problem.q.float() * 30).to(flavour)
    placed, q_scale = target.put((replace(problem, q=form(q)), torch.zeros(1)))
    for scale in 0.031, 0.4:
        out, lse = placed.decode(q_scale=q_scale.fill_(scale), return_lse=True, backend=target.backend)
        assert out.dtype == (torch.float16 if format == "fp16" else torch.bfloat16)
        assert_solves(replace(problem, q=q.double() * torch.tensor(scale).double()), out, lse)


@pytest.mark.parametrize("q_len", [None, 1, 3, [2, 1]], ids=str)
def test_results_are_fresh_contiguous_tensors_shaped_like_q(target, q_len):
    problem = make_problem("bf16", [70, 9], q_len=q_len)
    placed = target.put(problem)
    alone = placed.decode(backend=target.backend)
    out, lse = placed.decode(return_lse=True, backend=target.backend)
    assert_solves(problem, out, lse)
    assert torch.equal(alone, out) and alone.data_ptr() != out.data_ptr()
    assert (out.dtype, out.device, lse.device) == (torch.bfloat16, target.device, target.device)
    assert lse.shape == out.shape[:-1] and out.is_contiguous() and lse.is_contiguous()


def test_a_nan_query_spoils_only_its_own_row(target):
    problem = make_problem("bf16", [300, 9], q_len=2)
    want = torch.stack([out for out, _ in problem.expected()])
    problem.q[0, 1, 5, 100] = torch.nan
    out, _ = target.decode(problem, fill=0)
    assert out[0, 1, 5].isnan().all()
    out[0, 1, 5] = want[0, 1, 5] = 0
    assert_close(out, want)
