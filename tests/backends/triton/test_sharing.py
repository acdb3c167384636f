"""How programs share out rows and tokens, in Triton's interpreter. Work is counted in matrix products."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import INTERPRETED, assert_same_bits, assert_solves, some_requests

from mixed_mla.testing import make_problem

interpreter = pytest.importorskip("interpreter")

import triton.language as tl  # noqa: E402
from interpreter import Card  # noqa: E402

from mixed_mla.backends.triton import pieces, shapes, tiles  # noqa: E402

NARROW = {"latent": 128, "rotary": 0}  # a tile takes two products
TILE = 64


@pytest.fixture
def work(monkeypatch):
    """A function that solves a problem, and gives its results and the products of each program."""
    counts, dot = Counter(), interpreter._dot

    def counted(builder, *operands):
        counts[builder.grid_idx] += 1
        return dot(builder, *operands)

    def solve(problem, card, **options):
        counts.clear()
        with card.plugged_in():
            out, lse = INTERPRETED.decode(problem, **options)
        assert_solves(problem, out, lse)
        return out, lse, list(counts.values())

    monkeypatch.setattr(interpreter, "_dot", counted)
    return solve


@pytest.mark.parametrize(("arch", "format", "rows"), [("gfx950", "fp16", 64), ("gfx942", "mxfp4", 32)])
def test_a_tall_program_takes_many_rows_in_one_pass(work, arch, format, rows):
    problem = make_problem(format, [2 * TILE + 1], heads=rows // 2 - 3, q_len=2, layout="paged")
    counts = work(problem, Card(arch, sms=2))[2]
    assert len(counts) == 2 and sum(counts) < 2 * sum(
        work(replace(problem, q=problem.q[:, :1, :1]), Card(arch))[2]
    )


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block"])
def test_the_query_as_wgmma_takes_it(work, monkeypatch, format):
    monkeypatch.setitem(shapes.TALL_TILINGS, "gfx942", shapes.TALL_TILINGS["sm_90"])
    monkeypatch.setattr(shapes.Shape, "warpgroups", True)
    monkeypatch.setattr(shapes.Shape, "prefetches", False)  # which is PTX
    work(make_problem(format, [70, 3], heads=40), Card("gfx942", sms=1))


@pytest.mark.parametrize(("q_len", "spare"), [([2, 1, 1], 0), ([1, 1, 1], 6)])
def test_uneven_packed_queries_leave_no_program_idle(work, q_len, spare):
    problem = make_problem("fp8", [16 * TILE] * 3, q_len=q_len, **NARROW)
    problem = replace(problem, q=torch.cat([problem.q, problem.q[:1].expand(spare, -1, -1)]))
    assert len(work(problem, Card("gfx950", sms=2))[2]) == 6


def test_empty_requests_take_no_share(work):
    problem = make_problem("bf16", [0] * 5 + [4 * TILE] + [0] * 9, **NARROW)
    assert work(problem, Card("gfx942", sms=2))[2] == [2] * 4


def test_the_holes_at_the_end_of_a_list_take_no_products(work, monkeypatch):
    monkeypatch.setattr(tiles, "SCAN", tl.constexpr(TILE))
    problem = make_problem("bf16", [8 * TILE], layout="sparse", **NARROW)
    problem.layout.tensors[1][..., TILE + 1 :] = -1
    problem.slots[0] = problem.slots[0][: TILE + 1]
    assert sorted(work(problem, Card("gfx942", sms=1))[2]) == [2, 4]  # each split keeps a tile


@pytest.mark.parametrize(("format", "widths"), [("mxfp4", NARROW), ("fp8_v4", {})])
def test_an_invariant_request_is_spread_and_keeps_its_bits(work, monkeypatch, format, widths):
    monkeypatch.setattr(pieces, "LEAST_PIECE", tl.constexpr(TILE))
    problem = make_problem(format, [4 * TILE - 9], heads=2, score_std=3, **widths)
    problem = replace(problem, sinks=torch.randn(2))
    *alone, _ = work(problem, Card("gfx942", sms=1), batch_invariant=True)
    *spread, counts = work(problem, Card("gfx942", sms=4), batch_invariant=True)
    assert len(counts) == 4
    for got, want in zip(spread, alone, strict=True):
        assert_same_bits(got, want)


def test_a_request_that_finds_no_berths_keeps_its_bits(work, monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_PIECE", tl.constexpr(TILE))
    monkeypatch.setattr(pieces, "PIECES_PER_ROOM", tl.constexpr(1))
    problem, card = make_problem("bf16", [5 * TILE] * 2, heads=2, **NARROW), Card("gfx942", sms=3)
    both, _, counts = work(problem, card, batch_invariant=True)
    assert len(counts) > 2 and max(counts) == 2 * 5
    assert_same_bits(both[1:], work(some_requests(problem, 1, 2), card, batch_invariant=True)[0])
