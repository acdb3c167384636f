"""Choosing a back end, explain and warmup."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import UNWRITTEN, assert_solves, every_format, every_layout, ints, some_requests

import mixed_mla as mla
from mixed_mla.formats import FORMATS, SIZED, Widths
from mixed_mla.runtime import dispatch
from mixed_mla.testing import make_problem


def arguments(problem):
    return problem.q, problem.cache, problem.layout


def on_meta():
    cache = mla.KVCache.empty(2, 4, "bf16", device="meta")
    return cache.data[:1], cache, mla.Ragged(ints([0, 8]).to("meta"))


@every_format
@every_layout
def test_explain_names_the_back_end_and_its_configuration(target, format, layout):
    problem = target.put(make_problem(format, [9], layout=layout))
    mla.validate(*arguments(problem), backend=target.backend)
    text = mla.explain(*arguments(problem), softmax_scale=0.1, return_lse=True, backend=target.backend)
    name, configuration = text.split(" runs: ")
    mode = {"ragged": "contiguous", "sparse": "slots"}.get(layout, "pages")
    pattern = rf"{format}\b.*, addressing by {mode}, tiles of \d+ tokens by 16 query rows; .* equal shares.*"
    assert name == target.backend
    assert re.fullmatch("float32, in chunks of 1024 tokens" if name == "cpu" else pattern, configuration)


def test_explain_has_a_verdict_on_each_back_end_and_decode_follows_it(target):
    problem = target.put(make_problem("bf16", [300]))
    verdicts = [line.split(":")[0].split(" ", 1) for line in mla.explain(*arguments(problem)).splitlines()]
    assert tuple(name for name, _ in verdicts) == dispatch.BACKENDS
    (chosen,) = (name for name, verdict in verdicts if verdict == "runs")
    assert torch.equal(problem.decode(), problem.decode(backend=chosen))


def test_explain_says_why_a_back_end_declines():
    assert "cpu declines: it takes CPU tensors, and these are on meta" in mla.explain(*on_meta())


@pytest.mark.parametrize(("backend", "opening"), [(None, "No back end can"), ("cpu", "backend='cpu' cannot")])
def test_a_call_that_nothing_can_run_gives_the_reasons(backend, opening):
    with pytest.raises(ValueError, match=rf"(?s){opening} run this call on meta.*cpu: it takes CPU tensors"):
        mla.decode(*on_meta(), softmax_scale=0.1, backend=backend)


@pytest.mark.parametrize("function", [mla.explain, mla.validate, mla.warmup])
def test_looking_at_a_call_makes_decodes_checks(function):
    q, cache, layout = arguments(make_problem("bf16", [9]))
    with pytest.raises(ValueError, match="q has shape"):
        function(q[..., :512], cache, layout)
    with pytest.raises(TypeError, match="num_splits"):
        function(q, cache, layout, num_splits=4)
    with pytest.raises(ValueError, match="softmax_scale is nan"):
        function(q, cache, layout, softmax_scale=torch.nan)
    with pytest.raises(TypeError, match="softmax_scale is a NoneType"):
        function(q, cache, layout, softmax_scale=None)


def test_a_format_that_a_back_end_does_not_list_is_declined(target, monkeypatch):
    monkeypatch.setitem(FORMATS, "other", other := replace(FORMATS["fp8"], name="other", holds=(Widths(),)))
    monkeypatch.setitem(SIZED, ("other", 512, 64), other)
    q, known, layout = arguments(target.put(make_problem("fp8", [9])))
    cache, slots = mla.KVCache(known.data, "other", scales=known.scales), target.put(ints([0]))
    for call in (
        partial(mla.decode, q, cache, layout, softmax_scale=0.1),
        partial(mla.append, cache, q[0, :1], slots),
        partial(mla.dequantize, cache),
    ):
        with pytest.raises(ValueError, match=f"{target.backend}: it does not implement format 'other'"):
            call(backend=target.backend)


@pytest.mark.parametrize(
    ("kind", "missing"),
    [
        ("options", "batch_invariant or causal"),
        ("layouts", "layout 'ragged'"),
        ("queries", "a q of torch.bfloat16"),
    ],
)
def test_anything_else_that_a_back_end_does_not_list_is_declined(target, monkeypatch, kind, missing):
    backend = dispatch.load(target.backend)
    monkeypatch.setattr(backend, "SERVES", replace(backend.SERVES, **{kind: ()}))
    dispatch.forget()
    with pytest.raises(ValueError, match=f"{target.backend}: it does not implement {missing}$"):
        target.put(make_problem("bf16", [9])).decode(batch_invariant=True, backend=target.backend)


@every_format
def test_warmup_reports_scratch_bytes_and_writes_nothing(target, format):
    problem = make_problem(format, [70, 9], layout="paged")
    placed, out = target.put((problem, torch.full((2, 16, 512), UNWRITTEN, dtype=problem.q.dtype)))
    size = mla.warmup(*arguments(placed), out=out, backend=target.backend)
    # Each block has 16 rows of two or three 16-bit partials and a float32 carry. The CPU has four chunks.
    text = mla.explain(*arguments(placed), backend=target.backend)
    blocks = re.search(r"(\d+) (?:blocks|programs)", text)
    least = (
        int(blocks[1]) * 16 * 512 * (2 * (3 if target.backend == "hopper" else 2) + 4)
        if blocks
        else 4 * 1024 * 576 * 4
    )
    assert least < size < 1.1 * least
    assert (out.cpu() == UNWRITTEN).all()
    assert torch.equal(placed.cache.data.view(torch.uint8).cpu(), problem.cache.data.view(torch.uint8))


def test_batch_sizes_1_to_64_need_a_handful_of_kernels(target, kernels_loaded):
    problem = make_problem("fp8", [5 + request for request in range(64)], layout="paged")
    placed = target.put(problem)
    for batch in range(1, 65):
        out = some_requests(placed, 0, batch).decode(backend=target.backend)
    assert_solves(problem, out)
    assert 1 <= kernels_loaded() <= 4


@pytest.mark.parametrize(("format", "heads"), [("mxfp4", 16), ("bf16", 128)])
def test_after_warmup_no_batch_size_or_length_needs_another_kernel(target, kernels_loaded, format, heads):
    problem = make_problem(format, [3, 3000, *[20] * 198], layout="paged", page_size=16, heads=heads)
    placed = target.put(problem)
    mla.warmup(*arguments(some_requests(placed, 0, 1)), backend=target.backend)
    warm = kernels_loaded()
    for batch in 1, 2, 33, 200:
        some_requests(placed, 0, batch).decode(backend=target.backend)
    slots = target.put(ints([0, 1]))
    tokens = mla.dequantize(placed.cache, slots, backend=target.backend)
    mla.append(placed.cache, tokens, slots, backend=target.backend)
    assert kernels_loaded() == warm > 0
