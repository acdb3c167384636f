"""A launch is told that it follows the append of `new` only when it may overlap that append."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import ints, rope_apart, with_tensors

import mixed_mla as mla
from mixed_mla.backends import cpu
from mixed_mla.backends.contract import Spec
from mixed_mla.runtime import dispatch
from mixed_mla.testing import make_problem

NEW = torch.ones(1, 576), ints([0])
SINKS = {"sinks": torch.zeros(16), "lse_without_sinks": True, "return_lse": True}


@pytest.fixture
def told(monkeypatch):
    """`told(problem, **options)` is what each launch of that call finds in `follows_append`."""
    seen = []
    monkeypatch.setattr(cpu, "_decode", lambda call: seen.append(call.follows_append))
    dispatch.forget()

    def run(problem, **options):
        seen.clear()
        problem.decode(**{"new": NEW} | options)
        return seen

    yield run
    dispatch.forget()


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_only_a_call_that_appends_tokens_follows_an_append(told, format):
    problem = make_problem(format, [9], layout="paged")
    assert told(problem) == told(problem, out=problem.q.new_empty(1, 16, 512)) == [True]
    assert told(problem, new=None) == [False]
    assert told(problem, new=(NEW[0][:0], NEW[1][:0])) == [False]


@pytest.mark.parametrize(("q_len", "first"), [(1, True), ([1], False)], ids=["even", "packed"])
def test_of_several_launches_only_the_first_does_and_only_with_no_work_before_it(told, q_len, first):
    problem = make_problem("bf16", [9], q_len=q_len)
    assert told(problem, **SINKS) == [first]
    problem.extra = make_problem("fp8", [9])
    assert told(problem) == [first, False]
    assert told(problem, **SINKS) == [first, False]


def test_results_that_torch_fills_are_work_before_a_launch(told):
    problem = replace(make_problem("bf16", [9]), extra=make_problem("fp8", [9]))
    torch.use_deterministic_algorithms(True)
    try:
        assert told(problem) == [False, False]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("format", "plane"), [("fp8", "data"), ("fp8", "rope"), ("mxfp4", "scales")])
def test_no_input_may_lie_in_what_the_append_writes(told, format, plane):
    problem = make_problem(format, [9], heads=1, layout="paged")
    problem.cache = rope_apart(problem.cache) if plane == "rope" else problem.cache
    row = getattr(problem.cache, plane)[-1, 0].view(torch.uint8)[:4].zero_()
    layout = mla.Paged(problem.layout.table, row.view(torch.int32))
    assert told(problem) == [True]
    assert told(replace(problem, layout=layout)) == [False]
    assert told(problem, sinks=row.view(torch.float32)) == [False]
    assert told(problem, mask=row[:1].view(torch.bool)[None, None]) == [False]
    assert told(problem, extra=(make_problem("bf16", [9]).cache, layout)) == [False, False]
    assert told(problem, extra=(problem.cache, problem.layout)) == [False, False]
    if format == "fp8":
        assert told(replace(problem, cache=with_tensors(problem.cache, scales=row.view(torch.float32)))) == [
            False
        ]


def test_nor_may_q_or_out(told):
    problem = make_problem("bf16", [9], heads=4)
    assert told(replace(problem, q=problem.cache.data[None, :4])) == [False]
    assert told(problem, out=problem.cache.data[None, :4, :512]) == [False]


def test_the_append_must_be_the_same_back_ends(told, monkeypatch):
    other = SimpleNamespace(build_append=cpu.build_append)
    with monkeypatch.context() as patch:
        problem = make_problem("bf16", [9])
        dispatch.forget()
        patch.setattr(dispatch, "choose", lambda _, work, __: cpu if isinstance(work, Spec) else other)
        assert told(problem) == [False]
