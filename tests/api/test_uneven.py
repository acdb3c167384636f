"""Batches as engines make them: padded, with a few drafts, short top-k lists or one long request."""

from dataclasses import replace

import pytest
import torch
from support import UNWRITTEN, assert_same_bits, assert_solves, every_layout, some_requests

import mixed_mla as mla
from mixed_mla.runtime import dispatch
from mixed_mla.testing import TOLERANCE, make_problem


@every_layout
@pytest.mark.parametrize(("heads", "sinks"), [(3, True), (16, False), (65, False)])
def test_runs_of_empty_requests_may_lie_anywhere(target, layout, heads, sinks):
    lengths = [0] * 33 + [200] + [0] * 34 + [70, 0, 1] + [0] * 3
    problem = make_problem("fp8", lengths, layout=layout, heads=heads)
    problem.sinks = torch.randn(heads) if sinks else None
    target.check(problem)


@pytest.mark.parametrize("q_lens", [[2, 1, 1, 1], [2, 2, 2, 2], [1, 0, 1, 1], [5, 1, 0, 1]], ids=str)
@pytest.mark.parametrize("spare", [0, 9])
def test_packed_requests_may_have_fewer_queries_than_the_average(target, q_lens, spare):
    problem = make_problem("fp8", [200, 70, 130, 0], layout="paged", heads=64, q_len=q_lens)
    problem.q = torch.cat([problem.q, problem.q.new_zeros(spare, 64, 576)])
    out, lse = target.decode(problem, fill=UNWRITTEN)
    assert_solves(problem, out, lse)
    assert (out[sum(q_lens) :] == UNWRITTEN).all()


def listed(counts, width, **options):
    """Each list has so many slots, and then holes."""
    problem = make_problem("fp8", counts, layout="sparse", **options)
    indices = problem.layout.indices.new_full((len(counts), 1, width), -1)
    for row, slots in zip(indices, problem.slots, strict=True):
        row[0, : len(slots)] = slots
    return replace(problem, layout=mla.Sparse(indices))


@pytest.mark.parametrize("counts", [[65], [0, 1, 64, 257, 599, 600, 344]], ids=["shared", "whole"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_a_list_may_end_in_any_number_of_holes(target, counts, index_dtype):
    target.check(listed(counts, 600, index_dtype=index_dtype))


@pytest.mark.parametrize("invariant", [False, True])
def test_both_lists_may_end_in_holes(target, invariant):
    problem = replace(listed([0, 3, 70, 100], 100), extra=listed([0, 129, 0, 300], 300, seed=1))
    target.check(problem, batch_invariant=invariant)


def test_a_bad_index_among_the_last_holes_still_shows(target):
    problem = listed([9] * 7, 400, index_dtype=torch.int64)
    problem.layout.indices[2, 0, 390] = (1 << 32) - 1  # its low half is that of a hole
    out, lse = target.decode(problem)
    assert out[2].isnan().all()
    assert_solves(problem, out, lse, but={2})


@pytest.mark.parametrize(("layout", "heads"), [("paged", 16), ("ragged", 70), ("sparse", 16)])
@pytest.mark.usefixtures("short_stretches")
def test_invariant_pieces_give_the_same_bits_whoever_takes_them(target, layout, heads):
    long = 40_000 if target.on_gpu else 1200
    problem = make_problem("fp8", [long, 129, 0, long // 4, 5], layout=layout, heads=heads, score_std=4)
    together = target.check(problem, batch_invariant=True)
    for request in 0, 1, 3:
        alone = target.decode(some_requests(problem, request, request + 1), batch_invariant=True)
        for got, want in zip(alone, together, strict=True):
            assert_same_bits(got[0], want[request])


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("others", [3, 131, 700])
def test_a_long_invariant_request_has_the_same_bits_in_any_batch(gpu, heads, others):
    problem = make_problem("fp8", [50_000], layout="paged", heads=heads, device=gpu.device)
    alone = problem.decode(batch_invariant=True, backend=gpu.backend)
    assert problem.error(alone) <= TOLERANCE
    _, table, lengths = problem.layout.tensors
    layout = mla.Paged(table.expand(1 + others, -1), lengths.repeat(1 + others))
    many = replace(problem, q=problem.q.expand(1 + others, -1, -1), layout=layout)
    out = many.decode(batch_invariant=True, backend=gpu.backend)
    assert_same_bits(out, alone.expand_as(out))


@pytest.fixture
def spare(target, monkeypatch):
    if target.backend == "cpu":
        pytest.skip("it has no SMs")

    def leave(count):
        monkeypatch.setenv("MIXED_MLA_SPARE_SMS", count)
        dispatch.forget()

    yield leave
    dispatch.forget()


def test_spare_sms_change_the_grid(target, spare):
    problem, plans = make_problem("fp8", [700, 9], layout="paged", device=target.device), []
    for count in "0", "2":
        spare(count)
        plans.append(str(mla.explain(problem.q, problem.cache, problem.layout, backend=target.backend)))
    assert plans[0] != plans[1]
    assert problem.error(problem.decode(backend=target.backend)) <= TOLERANCE


@pytest.mark.parametrize("count", ["-1", "six", "9999"])
def test_a_wrong_number_of_spare_sms_is_named(target, spare, count):
    spare(count)
    with pytest.raises(ValueError, match=f"MIXED_MLA_SPARE_SMS is '{count}'"):
        target.decode(make_problem("fp8", [9]))
