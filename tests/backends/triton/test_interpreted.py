"""The kernels' logic in Triton's interpreter. `pytest --emulate --backend triton` runs every test so."""

from dataclasses import replace

import pytest
import torch
from support import (
    INTERPRETED,
    assert_close,
    assert_same_bits,
    assert_solves,
    every_format,
    ints,
    pair,
    rope_apart,
)

import mixed_mla as mla
from mixed_mla import formats
from mixed_mla.backends import triton as backend
from mixed_mla.cache import pool_of
from mixed_mla.formats.elements import E4M3_FNUZ, E8M0, FP16
from mixed_mla.testing import make_problem

Card = pytest.importorskip("interpreter").Card
launch = pytest.importorskip("mixed_mla.backends.triton.launch")

every_amd_card = pytest.mark.parametrize("arch", ["gfx950", "gfx942"])


@every_amd_card
@every_format
def test_each_decoder_on_requests_that_are_split_empty_and_whole(arch, format):
    with Card(arch).plugged_in():
        INTERPRETED.check(make_problem(format, [330, 0, 9], score_std=30))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("paged", {"q_len": 3, "heads": 12}),
        ("paged", {"page_size": 3, "index_dtype": torch.int64}),
        ("page_list", {"q_len": [5, 0, 1], "heads": 8}),
        ("sparse", {"q_len": 2}),
    ],
)
def test_layouts_and_queries(layout, options):
    problem = make_problem("mxfp4", [130, 4, 1], layout=layout, **options)
    with Card().plugged_in():
        INTERPRETED.check(problem, q=pair(problem.q), cache=rope_apart(problem.cache))


@pytest.mark.parametrize(("format", "widths"), [("fp8_v4", {}), ("mxfp4", {"latent": 128, "rotary": 32})])
def test_gfx942s_narrow_planes_in_stretches_with_sinks_and_a_mask(monkeypatch, format, widths):
    monkeypatch.setattr(launch.plan, "STRETCH", 64)
    problem = make_problem(format, [130, 0], heads=3, q_len=4, **widths)
    with Card("gfx942", sms=1).plugged_in():
        INTERPRETED.check(replace(problem, sinks=3 + torch.randn(3), mask=torch.rand(2, 4, 4) < 0.5))


def test_a_masked_token_leaves_no_trace_of_its_score():
    problem = make_problem("bf16", [9], heads=2, q_len=2, latent=128, rotary=32)
    problem = replace(problem, mask=torch.tensor([[[False, True], [False, False]]]))
    problem.cache.data[7, 128:] = torch.nan
    with Card(sms=1).plugged_in():
        INTERPRETED.check(problem)


def test_skipping_a_decay_of_one_changes_no_bit(monkeypatch):
    """Only NVIDIA's cards do. With so few rows, some tiles raise a peak and some do not."""
    problem = make_problem("mxfp4", [640], heads=2, score_std=3)
    with Card(sms=1).plugged_in():
        plain, _ = INTERPRETED.check(problem)
    monkeypatch.setattr(backend.shapes.Shape, "skips_decay", True)
    with Card(sms=1).plugged_in():
        assert_same_bits(INTERPRETED.check(problem)[0], plain)


def test_a_request_with_more_partials_than_are_read_at_once():
    with Card(sms=70).plugged_in():
        INTERPRETED.check(make_problem("bf16", [66 * 64], heads=1))


def test_more_requests_than_are_surveyed_at_once():
    q_len = [int(request % 60 == 0) for request in range(301)]
    with Card().plugged_in():
        INTERPRETED.check(make_problem("bf16", [5 * n for n in q_len], q_len=q_len))


def test_a_bad_page_spoils_its_request_alone():
    problem = make_problem("fp8", [200, 70], layout="paged")
    problem.layout.tensors[1][0, 2] = 10**6
    with Card().plugged_in():
        out, lse = INTERPRETED.decode(problem)
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_solves(problem, out, lse, but=[0])


def test_an_mxfp4_scale_past_the_decoders_range_gives_nan():
    problem = make_problem("mxfp4", [9, 9])
    problem.cache.scales[3, 5] = 177
    with Card().plugged_in():
        out, lse = INTERPRETED.decode(problem)
    assert out[0].isnan().all()
    assert_solves(problem, out, lse, but=[0])


def test_an_fp16_query_keeps_its_bits_over_mxfp4():
    problem = make_problem("mxfp4", [70], score_std=100)
    with Card().plugged_in():
        INTERPRETED.check(replace(problem, q=torch.randn(1, 16, 576).half()))


@every_format
def test_append_and_dequantize_match_the_definition(format):
    kv, slots = torch.randn(3, 576) * 2 ** (12 * torch.rand(3, 576) - 10), ints([5, -1, 2])
    scale = 0.01 if format in ("fp8", "fp8_fnuz") else None
    got, want = (mla.KVCache.empty(2, 4, format, scale=scale) for _ in range(2))
    mla.append(want, kv, slots)
    with Card().plugged_in():
        mla.append(got, kv, slots, backend="triton")
        values = mla.dequantize(got, slots, backend="triton")
    assert_same_bits(got.data.view(torch.uint8), want.data.view(torch.uint8))
    assert_same_bits(values, mla.dequantize(want, slots))


def described(monkeypatch, known, widths, **changes):
    """A new format in the tables, which holds those widths alone."""
    format = replace(known, widths=widths, holds=(widths,), **changes)
    monkeypatch.setitem(formats.FORMATS, format.name, format)
    monkeypatch.setitem(formats.SIZED, (format.name, *widths), format)
    return format


@pytest.mark.parametrize(
    ("name", "changes", "blocks"),
    [
        ("fp8_block", {"element": E4M3_FNUZ, "rotary": FP16}, {"size": 16, "scale": E8M0, "peak": 240}),
        ("mxfp4", {}, {"size": 16, "scale": FP16, "peak": 6, "least_exponent": -3}),
    ],
)
def test_append_and_gather_follow_a_description_that_no_format_has(monkeypatch, name, changes, blocks):
    known = formats.FORMATS[name]
    blocks, widths = replace(known.blocks, **blocks), formats.Widths(256, 32)
    format = described(monkeypatch, known, widths, name=f"unlike_{name}", blocks=blocks, **changes)
    kv = torch.randn(2, widths.total) * 2 ** (12 * torch.rand(2, widths.total) - 10)
    kv[1, :16], kv[1, 40] = 0, torch.inf
    data, scales = format.encode(kv, None)
    blank = None if scales is None else torch.zeros_like(scales)
    cache = mla.KVCache(torch.zeros_like(data), format.name, scales=blank, latent=widths.latent)
    values = torch.empty_like(kv)
    with Card().plugged_in():
        backend.build_append(pool_of(cache), kv.dtype)(cache, kv, None, None)
        backend.build_gather(pool_of(cache), kv.dtype)(cache, values, None, None)
    assert_same_bits(cache.data, data)
    assert_same_bits(values, format.decode(data, scales, kv.dtype))


@pytest.mark.parametrize(("name", "block"), [("fp8_block", 64), ("mxfp4", 16)])
def test_decode_takes_its_widths_from_the_cache_and_its_blocks_from_the_table(monkeypatch, name, block):
    known, widths = formats.FORMATS[name], formats.Widths(256, 64)
    format = described(
        monkeypatch, known, widths, name=f"narrow_{name}", blocks=replace(known.blocks, size=block)
    )
    monkeypatch.setitem(launch.TRAITS, format.name, replace(launch.TRAITS[name], block=block))
    monkeypatch.setattr(backend, "SERVES", replace(backend.SERVES, formats=(format.name,), widths=None))
    monkeypatch.setattr(launch.plan, "STRETCH", 64)
    data, scales = format.encode(torch.randn(200, widths.total), None)
    cache = mla.KVCache(data, format.name, scales=scales, latent=widths.latent)
    q = torch.randn(1, 2, widths.total).bfloat16()
    with Card(sms=2).plugged_in():
        out = mla.decode(q, cache, mla.Ragged(ints([0, 200])), softmax_scale=0.1, backend="triton")
    kv = format.decode(data, scales, torch.float64)
    assert_close(out, (0.1 * q.double() @ kv.T).softmax(-1) @ kv[:, : widths.latent])


def test_merge_passes_over_an_empty_part():
    outs, lses = torch.randn(3, 2, 600), torch.randn(3, 2)
    outs[1], lses[1] = torch.nan, -torch.inf
    with Card().plugged_in():
        got = mla.merge(outs, lses, backend="triton")
    torch.testing.assert_close(got, mla.merge(outs, lses))
