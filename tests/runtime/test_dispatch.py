"""A launcher serves every call of its form, and sizes are checked all the same."""

from dataclasses import fields, replace
from inspect import signature
from unittest import mock

import pytest
import torch
from support import assert_same_bits, assert_solves, every_layout, ints, pair, some_requests, spread

import mixed_mla as mla
from mixed_mla.backends.contract import Call
from mixed_mla.runtime import dispatch, inspection
from mixed_mla.testing import make_problem


@pytest.fixture
def spy(target):
    """`spy(name)` counts the calls of one of the back end's functions."""
    backend = dispatch.load(target.backend)
    dispatch.forget()
    with pytest.MonkeyPatch.context() as patches:
        yield lambda name: patches.setattr(backend, name, x := mock.Mock(wraps=getattr(backend, name))) or x


@every_layout
def test_new_batch_sizes_share_a_launcher(target, spy, layout):
    problem, build = make_problem("fp8", [9, 3, 70, 1], layout=layout), spy("build")
    for batch in 2, 4, 3, 2:
        target.check(some_requests(problem, 0, batch))
    assert build.call_count == 1


def test_new_table_widths_and_strides_share_a_launcher(target, spy):
    problem, build = make_problem("fp8", [9, 70], layout="paged"), spy("build")
    for spare, q in (0, problem.q), (5, problem.q), (1, spread(problem.q)), (0, problem.q):
        table = torch.nn.functional.pad(problem.layout.table, (0, spare))
        target.check(problem, q=q, layout=mla.Paged(table, problem.layout.lengths))
    assert build.call_count == 1


def test_appends_of_any_count_share_a_launcher(target, spy):
    kv, cache = target.put((torch.randn(6, 576).bfloat16(), mla.KVCache.empty(2, 3, "bf16")))
    build = spy("build_append")
    for own in slice(0, 1), slice(1, 4), slice(4, 6):
        mla.append(cache, kv[own], target.put(torch.arange(6)[own]), backend=target.backend)
    assert_same_bits(cache.data.view(6, 576), kv)
    assert build.call_count == 1


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("q has a batch of 2 requests, but layout has 3", {"layout": mla.Ragged(ints([0, 1, 2, 3]))}),
        ("rotary part has shape", {"q": (zeros(2, 4, 512), zeros(3, 4, 64))}),
        ("out has shape", {"out": zeros(3, 4, 512)}),
        ("out is written to", {"out": zeros(1, 4, 512).expand(2, 4, 512)}),
        ("q has 4,294,967,296 rows", {"q": tuple(x.expand(2**30, -1, -1) for x in pair(zeros(1, 4, 576)))}),
    ],
    ids=["batch", "rotary", "out", "overlap", "rows"],
)
def test_a_wrong_size_is_named_after_a_call_of_the_same_form_has_passed(message, change):
    good = {"q": pair(zeros(2, 4, 576)), "cache": mla.KVCache(zeros(8, 576)), "out": zeros(2, 4, 512)}
    good |= {"layout": mla.Ragged(ints([0, 4, 8])), "softmax_scale": 0.1}
    mla.decode(**good)
    with pytest.raises(ValueError, match=message):
        mla.decode(**good | change)


@pytest.mark.parametrize(
    ("message", "rotary", "slots"), [("slots has shape", 2, 3), ("rotary part has shape", 3, 2)]
)
def test_a_wrong_count_is_named_after_an_append_of_the_same_form_has_passed(message, rotary, slots):
    cache = mla.KVCache(zeros(8, 576))
    mla.append(cache, pair(zeros(2, 576)), torch.arange(2))
    with pytest.raises(ValueError, match=message):
        mla.append(cache, (zeros(2, 512), zeros(rotary, 64)), torch.arange(slots))


def test_a_launcher_for_aligned_rows_is_not_given_others(target, spy):
    problem, declines = make_problem("bf16", [9, 3]), spy("declines")
    target.check(problem)
    declines.return_value = "its rows are askew"
    for gap, start in (2, 0), (0, 2):
        with pytest.raises(ValueError, match="askew"):
            target.decode(replace(problem, q=spread(problem.q, gap, start)))


def test_a_kept_launcher_serves_other_tensors_of_the_same_shapes(target, spy):
    first, second = (make_problem("mxfp4", [70, 9], layout="paged", seed=seed) for seed in (1, 2))
    placed, build = target.put([first, second]), spy("build")
    assert_solves(first, placed[0].decode(backend=target.backend))
    out = placed[1].decode(softmax_scale=0.3, backend=target.backend)
    assert_solves(replace(second, softmax_scale=0.3), out)
    assert build.call_count == 1


def test_a_call_holds_every_argument_of_decode_and_inspection_has_its_defaults():
    parameters = signature(mla.decode).parameters
    assert {field.name for field in fields(Call)} == {*parameters, "q_rope", "lse"} - {"new"}
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    assert defaults | {"softmax_scale": 1.0} == inspection.DEFAULTS
