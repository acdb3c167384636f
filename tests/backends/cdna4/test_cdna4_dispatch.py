"""Which calls the MI355X kernel takes. None is launched."""

from dataclasses import replace

import pytest
import torch
from support import serving_cpu, spread

import mixed_mla as mla
from mixed_mla.backends import cdna4
from mixed_mla.runtime import dispatch
from mixed_mla.runtime.inspection import examine
from mixed_mla.testing import make_problem


def verdict(problem, backend="cdna4", **options):
    spec, _ = examine(problem.q, problem.cache, problem.layout, q_indptr=problem.q_indptr, **options)
    with serving_cpu(cdna4):
        return dict(dispatch.verdicts(spec.device, spec, backend))["cdna4"]


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("layout", ["ragged", "paged", "page_list"])
@pytest.mark.parametrize("shape", [{"heads": 128}, {"q_len": 4, "page_size": 1}, {"q_len": [3]}])
def test_it_takes_dense_calls_but_only_by_name(format, layout, shape):
    problem = make_problem(format, [9], layout=layout, **shape)
    assert verdict(problem, return_lse=True) is None
    assert verdict(problem, None) == dispatch.OPT_IN["cdna4"]


@pytest.mark.parametrize(
    ("format", "shape", "options", "named"),
    [
        ("fp8_block", {}, {}, "fp8_block"),
        ("fp8", {"latent": 256}, {}, "256 latent"),
        ("fp8", {"layout": "sparse"}, {}, "sparse"),
        ("fp8", {}, {"sinks": torch.zeros(16)}, "sinks"),
        ("fp8", {"q_len": 2}, {"mask": torch.ones(1, 2, 2, dtype=torch.bool)}, "mask"),
        ("fp8", {}, {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_it_names_what_it_declines(format, shape, options, named):
    assert named in verdict(make_problem(format, [9], **shape), **options)


def test_it_declines_queries_that_it_cannot_load():
    problem = make_problem("fp8", [9])
    assert "float16" in verdict(replace(problem, q=problem.q.half()))
    assert "16 bytes" in verdict(replace(problem, q=spread(problem.q, gap=2)))


@pytest.mark.parametrize(
    ("shape", "strides", "layout", "named"),
    [
        ((4, 64), (2**32, 576), "paged", "4 GiB"),
        ((4, 64), (576, 2**23), "paged", "8 MiB"),
        ((2**25, 1), (576, 576), "paged", "16 GiB of data"),
        ((2**19, 64), (64 * 576, 576), "paged", None),
        ((4, 64), (65 * 576, 576), "ragged", "gaps"),
        ((0, 64), (64 * 576, 576), "paged", "one slot"),
    ],
)
def test_it_declines_a_cache_that_its_offsets_cannot_reach(shape, strides, layout, named):
    data = torch.empty_strided((*shape, 576), (*strides, 1), dtype=torch.float8_e4m3fn, device="meta")
    q, ids = (
        torch.empty(1, 16, 576, dtype=torch.bfloat16),
        torch.empty(1, 2, dtype=torch.int32, device="meta"),
    )
    placed = mla.Paged(ids, ids[:, 0]) if layout == "paged" else mla.Ragged(ids[0])
    spec, _ = examine(q.to("meta"), mla.KVCache(data, scales=torch.empty((), device="meta")), placed)
    reason = cdna4.declines(spec.pool, spec)
    assert reason is None if named is None else named in reason


@pytest.mark.parametrize(
    ("arch", "release", "named"), [("gfx942", "3.6.0", "gfx942"), ("gfx950", "3.8.0", "3.8.0")]
)
def test_it_needs_the_card_and_the_compiler_that_were_emulated(monkeypatch, arch, release, named):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", release)
    monkeypatch.setattr(cdna4, "architecture", lambda _: arch)
    monkeypatch.setattr(cdna4.triton, "unavailable", lambda _: None)
    assert named in cdna4.unavailable.__wrapped__(torch.device("cuda", 0))
