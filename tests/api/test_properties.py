"""Seeded random problems, and what must hold between one call and another."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FORMATS,
    assert_same_bits,
    assert_solves,
    dense_layouts,
    every_format,
    every_layout,
    some_requests,
)

from mixed_mla.testing import make_problem

LENGTHS = st.integers(0, 20) | st.sampled_from([63, 64, 65, 128, 256]) | st.integers(0, 400)
COMMON = {
    "format": st.sampled_from(FORMATS),
    "heads": st.sampled_from([8, 16, 32, 64, 128]) | st.integers(1, 128),
    "page_size": st.sampled_from([1, 16, 64, 256]) | st.integers(1, 70),
    "causal": st.booleans(),
    "score_std": st.sampled_from([1, 5, 100]),
    "index_dtype": st.sampled_from([torch.int32, torch.int64]),
    "seed": st.integers(0, 999),
}


@every_layout
@settings(max_examples=30)
@given(
    lengths=st.lists(LENGTHS, min_size=1, max_size=4),
    q_len=st.none() | st.integers(1, 16),
    invariant=st.booleans(),
    options=st.fixed_dictionaries(COMMON),
)
@pytest.mark.emulated(0)
def test_random_problems_equal_the_reference(target, layout, lengths, q_len, invariant, options):
    problem = make_problem(lengths=lengths, q_len=q_len, layout=layout, **options)
    assert_solves(problem, *target.decode(problem, batch_invariant=invariant))


@dense_layouts
@settings(max_examples=25)
@given(
    requests=st.lists(st.tuples(LENGTHS, st.integers(0, 2) | st.integers(0, 16)), min_size=1, max_size=5),
    invariant=st.booleans(),
    options=st.fixed_dictionaries(COMMON),
)
@pytest.mark.emulated(0)
def test_random_packed_problems_equal_the_reference(target, layout, requests, invariant, options):
    lengths, q_lens = zip(*requests, strict=True)
    problem = make_problem(lengths=lengths, q_len=q_lens, layout=layout, **options)
    assert_solves(problem, *target.decode(problem, batch_invariant=invariant))


def assert_invariant(target, problem, request):
    """The request has the same bits alone, with its neighbours and in the whole batch."""
    batch, results = problem.layout._addressing.batch, []
    for begin, end in (request, request + 1), (request - 1, request + 2), (0, batch):
        part = some_requests(problem, begin, end)
        out, lse = target.decode(part, batch_invariant=True)
        if begin == request:
            assert_solves(part, out, lse)
        results.append([part.split(x)[request - begin] for x in (out, lse)])
    for out, lse in results[1:]:
        assert_same_bits(out, results[0][0])
        assert_same_bits(lse, results[0][1])


@every_format
@every_layout
def test_batch_invariant_bits_do_not_depend_on_other_requests(target, format, layout):
    assert_invariant(target, make_problem(format, [0, 31, 900, 500, 5], layout=layout), 2)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.emulated(0)
def test_batch_invariant_bits_hold_in_a_batch_that_fills_a_gpu(target, heads):
    assert_invariant(target, make_problem("fp8", [9] * 70 + [5000] + [20] * 70, heads=heads), 70)


@pytest.mark.parametrize("q_lens", [[16, 16, 1, 16, 16], [0, 1, 8, 0, 1]], ids=["among_more", "among_fewer"])
def test_batch_invariant_bits_do_not_depend_on_other_requests_queries(target, q_lens):
    assert_invariant(target, make_problem("bf16", [20, 31, 900, 200, 5], q_len=q_lens), 2)


def test_batch_invariant_bits_do_not_depend_on_the_width_of_the_table(target):
    problem = make_problem("bf16", [900], layout="paged")
    _, table, lengths = problem.layout.tensors
    wide = type(problem.layout)(torch.nn.functional.pad(table, (0, 4000)), lengths)
    outs = [
        target.decode(replace(problem, layout=x), batch_invariant=True)[0] for x in (problem.layout, wide)
    ]
    assert_same_bits(*outs)


@every_format
@every_layout
def test_a_repeated_call_gives_the_same_bits(target, format, layout):
    problem = target.put(make_problem(format, [1100, 3, 200], layout=layout))
    first, *others = [problem.decode(return_lse=True, backend=target.backend) for _ in range(4)]
    for out, lse in others:
        assert_same_bits(out, first[0])
        assert_same_bits(lse, first[1])
