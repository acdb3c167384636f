"""Caches and layouts in files. Those in stored/ come from the first release: never write them anew."""

import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    assert_solves,
    every_format,
    rope_apart,
    spread,
    with_tensors,
)

import mixed_mla as mla
from mixed_mla import formats, reference
from mixed_mla.testing import LAYOUTS, make_problem

STORED = Path(__file__).parent / "stored"


def through_torch(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


every_way = pytest.mark.parametrize(
    "round_trip",
    [through_torch, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy],
    ids=["torch", "pickle", "copy"],
)


def assert_same_cache(got, want):
    assert got.format == want.format
    for name in "data", "scales", "rope":
        if (tensor := getattr(want, name)) is None:
            assert getattr(got, name) is None
        else:
            assert getattr(got, name).dtype == tensor.dtype
            assert torch.equal(getattr(got, name).view(torch.uint8), tensor.view(torch.uint8))


@every_format
@every_way
def test_a_cache_comes_back_whole(format, round_trip):
    cache = mla.quantize(torch.randn(2, 3, 576), format)
    forms = [cache, with_tensors(cache, data=spread(cache.data))]
    if formats.FORMATS[format].separable:
        forms.append(rope_apart(cache))
    if format.startswith("mxfp4"):
        typed = cache.data.view(torch.float4_e2m1fn_x2), cache.scales.view(torch.float8_e8m0fnu)
        forms.append(with_tensors(cache, data=typed[0], scales=typed[1]))
    for form in forms:
        assert_same_cache(back := round_trip(form), form)
        assert_same_bits(mla.dequantize(back), mla.dequantize(cache))


@every_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_comes_back_whole(layout, round_trip):
    problem = make_problem("bf16", [70, 9], layout=layout)
    back = round_trip(problem.layout)
    assert type(back) is type(problem.layout)
    assert_solves(problem, replace(problem, layout=back).decode())


def test_a_cache_may_be_saved_beside_its_own_tensors():
    cache = mla.quantize(torch.randn(2, 576), "fp8")
    back, data = through_torch((cache, cache.data))
    assert_same_cache(back, cache)
    assert back.data.data_ptr() == data.data_ptr()


def test_a_cache_and_a_layout_saved_on_one_device_and_loaded_on_another(target):
    problem = make_problem("mxfp4", [130, 9], layout="paged")
    cache, layout = through_torch((problem.cache, problem.layout), map_location=target.device)
    loaded = replace(problem, q=target.put(problem.q), cache=cache, layout=layout)
    assert_solves(problem, loaded.decode(backend=target.backend))
    with pytest.raises(ValueError, match="cache is on meta"):
        replace(loaded, cache=through_torch(cache, map_location="meta")).decode(backend=target.backend)


def test_what_the_first_release_saved_still_opens(target):
    """Its fp8_block scales are no powers of two, and one MXFP4 cache has 40 bytes of scales a slot."""
    saved = torch.load(STORED / "version_1.pt", map_location=target.device)
    assert len(saved["caches"]) == 8
    for name, cache in saved["caches"].items():
        assert_same_bits(
            mla.dequantize(cache, dtype=torch.float32, backend=target.backend), saved["values"][name]
        )
    q = target.put(torch.randn(1, 16, 576).bfloat16())
    want, _ = reference.attend(q, saved["values"]["fp8_block"][:, 0], 0.1)
    for layout in saved["layouts"]:
        out = mla.decode(q, saved["caches"]["fp8_block"], layout, softmax_scale=0.1, backend=target.backend)
        assert_close(out, want.cpu())


def test_saved_caches_of_other_widths_and_of_planar_pages_still_open(target):
    saved = torch.load(STORED / "widths.pt", map_location=target.device)
    assert {cache.format for cache, _ in saved} >= {"fp8_v4", "fp8_block_fnuz", "mxfp4"}
    for cache, values in saved:
        assert_same_bits(mla.dequantize(cache, dtype=torch.float32, backend=target.backend), values)


def test_what_the_first_release_pickled_still_opens():
    caches, layouts = pickle.loads((STORED / "version_1.pickle").read_bytes())
    saved = torch.load(STORED / "version_1.pt")
    for name in "fp8_block", "mxfp4":
        assert_same_cache(caches[name], saved["caches"][name])
    assert list(map(repr, layouts)) == list(map(repr, saved["layouts"]))
