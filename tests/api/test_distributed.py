"""Context-parallel decode, on Gloo ranks."""

from dataclasses import replace
from datetime import timedelta
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same_bits, assert_solves, ints, values_of

import mixed_mla as mla
from mixed_mla import distributed
from mixed_mla.testing import make_problem

LENGTHS = [300, 5, 0, 2, 67]


def shard(problem, rank, ranks, layout, interleave):
    """This rank's cache and layout, and the keywords that place its tokens."""
    mine = []
    for slots in problem.slots:
        positions = torch.arange(len(slots))
        # The last run is two tokens long, so that a mask crosses a border.
        runs = (positions * (ranks - 1) // max(len(slots) - 2, 1)).clamp(max=ranks - 1)
        mine.append(positions[(positions // interleave % ranks if interleave else runs) == rank])
    own = make_problem("bf16", [len(x) for x in mine], layout=layout, page_size=4)
    for slots, positions, places in zip(problem.slots, mine, own.slots, strict=True):
        mla.append(own.cache, values_of(problem.cache, slots[positions]).float(), places)
    starts = None if interleave else ints([x[0] if len(x) else 0 for x in mine])
    return own.cache, own.layout, {"total_lengths": ints(LENGTHS), "starts": starts, "interleave": interleave}


def work(rank, ranks, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), ranks, rank)
    cases = product(["ragged", "paged", "page_list"], [None, 1, 3, 64], [(None, True), (4, True), (4, False)])
    for layout, interleave, (q_len, causal) in [
        *cases,
        ("sparse", 1, (None, True)),
        ("paged", 2, ([2, 0, 1, 3, 1], False)),
    ]:
        problem = make_problem("bf16", LENGTHS, heads=4, q_len=q_len, causal=causal, score_std=4)
        cache, own, placing = shard(problem, rank, ranks, layout, interleave)
        options = {"softmax_scale": problem.softmax_scale, "causal": causal, "q_indptr": problem.q_indptr}
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as collective:
            out, lse = distributed.decode(problem.q, cache, own, return_lse=True, **options, **placing)
        assert_solves(problem, out, lse)
        collective.assert_called_once()
        assert collective.call_args.args[1].nbytes == 1028 * lse.numel()
        first = out.clone()
        dist.broadcast(first, 0)
        assert_same_bits(out, first)

    pairs = [dist.new_group([first, first + 1]) for first in range(0, ranks, 2)]
    problem = make_problem("bf16", LENGTHS, q_len=3, seed=rank // 2)
    cache, own, placing = shard(problem, rank % 2, 2, "paged", 1)
    options = {"softmax_scale": problem.softmax_scale, "group": pairs[rank // 2], **placing}
    assert_solves(problem, distributed.decode(problem.q, cache, own, **options))

    if rank % 2:
        own.tensors[1][0, 37] = -1  # the page of the newest token
    out = distributed.decode(problem.q, cache, own, **options)
    assert out[0, -1].isnan().all()
    assert_solves(problem, out, but=[0])
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_several_ranks_equal_one_process(ranks, tmp_path):
    torch.multiprocessing.spawn(work, (ranks, tmp_path / "store"), ranks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs total_lengths"),
        ({"total_lengths": ints([9])}, "one of starts and interleave"),
        ({"total_lengths": ints([9]), "starts": ints([0]), "interleave": 1}, "one of starts and interleave"),
        ({"total_lengths": ints([9, 9]), "interleave": 1}, "total_lengths has shape"),
        ({"total_lengths": ints([9]), "interleave": 0}, "interleave is 0"),
        ({"q_indptr": ints([0, 2])}, "q_indptr needs causal=False"),
    ],
)
def test_a_mask_without_positions_is_refused_before_any_collective(options, message):
    problem = make_problem("bf16", [9], q_len=2)
    problem = replace(problem, q=problem.q[0]) if "q_indptr" in options else problem
    with pytest.raises(ValueError, match=message):
        distributed.decode(problem.q, problem.cache, problem.layout, softmax_scale=0.1, **options)
