"""Combining attention over disjoint sets of tokens."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support import assert_close, assert_lse_close, assert_same_bits, assert_solves, every_format, ints

import mixed_mla as mla
from mixed_mla.testing import make_problem


def merge(target, outs, lses):
    return [x.cpu() for x in mla.merge(*target.put((outs, lses)), backend=target.backend)]


def assert_merged(target, outs, lses):
    out, lse = merge(target, outs, lses)
    assert out.dtype == outs.dtype
    assert_close(out, (outs.double() * lses.double().softmax(0)[..., None]).sum(0))
    assert_lse_close(lse, lses.double().logsumexp(0))


@every_format
def test_merged_parts_equal_the_whole_and_an_empty_part_is_ignored(target, format):
    problem = make_problem(format, [300], q_len=2, causal=False, score_std=3)
    spans = pairwise([0, 1, 130, 130, 300])
    outs, lses = zip(
        *(target.decode(replace(problem, layout=mla.Ragged(ints(x)))) for x in spans), strict=True
    )
    assert_solves(problem, *merge(target, outs, lses))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 3, 512), (2, 512), (70, 2, 3, 5, 512), (3, 300, 7), (2, 3, 2049)], ids=str
)
def test_any_number_of_parts_rows_and_values(target, dtype, shape):
    assert_merged(target, torch.randn(shape).to(dtype), 3 * torch.randn(shape[:-1]))


@pytest.mark.parametrize("level", [1e4, -1e4])
def test_large_lses_do_not_overflow(target, level):
    assert_merged(target, torch.randn(3, 8, 512), level + 50 * torch.randn(3, 8))


def test_parts_may_be_views_at_any_address(target):
    assert_merged(target, torch.randn(8, 3, 600).transpose(0, 1)[..., :512], torch.randn(8, 3).T)
    assert_merged(target, torch.randn(1 + 3 * 512).bfloat16()[1:].view(3, 1, 512), torch.randn(4, 1)[1:])


def test_sequences_and_stacks_give_the_same_bits(target):
    outs, lses = torch.randn(3, 4, 512).bfloat16(), torch.randn(3, 4)
    for got, want in zip(merge(target, list(outs), tuple(lses)), merge(target, outs, lses), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("empty", [-torch.inf, torch.inf], ids=["ours", "flash_mla"])
@pytest.mark.emulated(None)
def test_a_part_that_saw_nothing_is_not_read(target, empty):
    outs, lses = torch.randn(2, 2, 512), torch.tensor([[empty, empty], [1.5, -torch.inf]])
    outs[lses.isinf()] = torch.nan
    out, lse = merge(target, outs, lses)
    assert_close(out[0], outs[1, 0])
    assert_lse_close(lse, lses[1].double())
    assert not out[1].any()


def test_nan_in_a_part_shows_in_its_row_alone(target):
    outs, lses = torch.randn(3, 4, 512), torch.randn(3, 4)
    lses[1, 0] = outs[2, 1] = torch.nan
    lses[:, 2] = torch.tensor([-torch.inf, torch.nan, -torch.inf])
    out, lse = merge(target, outs, lses)
    assert out[:3].isnan().all() and out[3].isfinite().all()
    assert lse.isnan().tolist() == [True, False, True, False]


def test_no_rows(target):
    out, lse = merge(target, torch.empty(2, 0, 16, 512), torch.empty(2, 0, 16))
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))
