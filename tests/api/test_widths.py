"""Tokens of other widths than 512 + 64, and the formats that came with them."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from support import (
    HOST,
    assert_close,
    assert_same_bits,
    assert_solves,
    ints,
    pair,
    rope_apart,
    spread,
    with_tensors,
)

import mixed_mla as mla
from mixed_mla import formats
from mixed_mla.testing import LAYOUTS, make_problem, relative_error

OTHERS = [key for key in formats.SIZED if key[1:] != (512, 64)]
# mxfp4_16 differs from mxfp4 in its count of scales, so few widths do: each latent and each rotary one, once.
SAMPLED = [key for key in OTHERS if key[0] != "mxfp4_16" or key[1:] in ((128, 64), (256, 32), (512, 0))]
every_other = pytest.mark.parametrize(("format", "latent", "rotary"), SAMPLED)
separable = pytest.mark.parametrize(
    ("format", "latent", "rotary"), [key for key in SAMPLED if formats.SIZED[key].separable]
)


@every_other
@pytest.mark.parametrize("heads", [16, 24, 64])
def test_decode(target, format, latent, rotary, heads):
    layout = LAYOUTS[(OTHERS.index((format, latent, rotary)) + heads // 8) % len(LAYOUTS)]
    sizes = {"latent": latent, "rotary": rotary, "heads": heads, "layout": layout, "score_std": 3}
    target.check(make_problem(format, [330, 0, 70], **sizes))
    target.check(make_problem(format, [130, 1], page_size=3, **sizes), batch_invariant=True)


# Between them, each width of each family of formats, at each count of rows.
@pytest.mark.emulated(None)
@pytest.mark.parametrize(
    ("format", "latent", "rotary", "heads"),
    [
        ("bf16", 256, 32, 64),
        ("fp16", 128, 0, 64),
        ("fp8", 128, 32, 32),
        ("fp8", 256, 64, 16),
        ("fp8_block", 512, 0, 16),
        ("fp8_v4", 512, 0, 64),
        ("int6", 512, 0, 16),
        ("mxfp4", 128, 64, 16),
        ("mxfp4", 256, 32, 32),
        ("mxfp4", 512, 0, 64),
        ("mxfp4_16", 256, 32, 32),
    ],
)
def test_each_shape_of_kernel(target, format, latent, rotary, heads):
    target.check(make_problem(format, [200, 9], latent=latent, rotary=rotary, heads=heads, layout="paged"))


@every_other
@pytest.mark.parametrize("heads", [16, 64])
def test_a_long_request(target, short_stretches, format, latent, rotary, heads):
    problem = make_problem(format, [900], latent=latent, rotary=rotary, heads=heads)
    target.check(problem)
    target.check(problem, batch_invariant=True)


@separable
def test_the_rotary_parts_apart(target, format, latent, rotary):
    problem = make_problem(format, [130, 9], latent=latent, rotary=rotary, q_len=2, layout="paged")
    cache = (
        rope_apart(problem.cache) if rotary else with_tensors(problem.cache, rope=problem.cache.data[..., :0])
    )
    cache = mla.KVCache(cache.data, format, scales=cache.scales, rope=cache.rope)
    assert cache.latent == latent
    target.check(problem, q=pair(problem.q, latent), cache=cache)


@every_other
@pytest.mark.parametrize("heads", [16, 64])
def test_an_fp8_query(target, format, latent, rotary, heads):
    problem = make_problem(format, [130, 9], latent=latent, rotary=rotary, heads=heads)
    q = spread(problem.q.to(torch.float8_e4m3fn))
    results = target.decode(replace(problem, q=q), q_scale=torch.tensor(0.5))
    assert_solves(replace(problem, q=q.double() * 0.5), *results)


@pytest.mark.parametrize(("latent", "rotary"), formats.ALL_WIDTHS)
@pytest.mark.parametrize(("gap", "start"), [(0, 15), (1, 3), (40, 14)])
def test_mxfp4_scales_of_any_stride(target, latent, rotary, gap, start):
    problem = make_problem("mxfp4", [200, 9], latent=latent, rotary=rotary)
    target.check(problem, cache=with_tensors(problem.cache, scales=spread(problem.cache.scales, gap, start)))


@every_other
@pytest.mark.emulated(6)
def test_every_back_end_stores_and_reads_the_same_bits(target, format, latent, rotary):
    values, slots = (
        torch.randn(5, latent + rotary) * torch.logspace(-6, 3, 5)[:, None],
        ints([7, 0, -1, 3, 4]),
    )
    scale = 0.1 if formats.FORMATS[format].one_scale else None
    want = mla.KVCache.empty(3, 3, format, scale=scale, latent=latent, rotary=rotary)
    whole, paired = target.put(want), target.put(want)
    mla.append(want, values, slots)
    for cache, kv in (whole, values), (paired, pair(values, latent)):
        mla.append(cache, *target.put((kv, slots)), backend=target.backend)
        for got, expected in zip(cache.tensors[:2], want.tensors[:2], strict=True):
            if expected is not None:
                assert_same_bits(got, expected)
    read = mla.dequantize(whole, target.put(slots), dtype=torch.float32, backend=target.backend)
    assert_same_bits(read, mla.dequantize(want, slots, dtype=torch.float32))


@every_other
def test_a_token_has_no_padding(format, latent, rotary):
    values = torch.randn(2, 3, 5, latent + rotary)
    cache = mla.quantize(values, format, latent=latent)
    bytes_of_a_token = {
        "fp8_block": latent + 16 + 2 * rotary,
        "fp8_block_fnuz": latent + 16 + 2 * rotary,
        "fp8_v4": 576,
        "int6": (latent + rotary) * 3 // 4 + 16,
        "mxfp4": (latent + rotary) // 2,
        "mxfp4_16": (latent + rotary) // 2,
    }.get(format, (latent + rotary) * (1 if format.startswith("fp8") else 2))
    assert cache.data.nbytes == 30 * bytes_of_a_token
    assert relative_error(mla.dequantize(cache), values) < (0.13 if format.startswith("mxfp4") else 0.04)
    assert_same_bits(mla.quantize(pair(values, latent), format).data, cache.data)


def test_the_widths_are_saved(tmp_path):
    cache = mla.quantize(torch.randn(3, 288), "fp8", latent=256)
    torch.save(cache, tmp_path / "cache.pt")
    for loaded in torch.load(tmp_path / "cache.pt"), pickle.loads(pickle.dumps(cache)), copy.deepcopy(cache):
        assert loaded.latent == 256
        assert_same_bits(mla.dequantize(loaded), mla.dequantize(cache))


@pytest.mark.compiles
@pytest.mark.parametrize(("format", "latent", "rotary"), [("mxfp4", 256, 32), ("fp8_v4", 512, 0)])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(device, format, latent, rotary, backend):
    problem = make_problem(format, [70, 9], latent=latent, rotary=rotary, layout="paged")
    kv, slots = torch.randn(2, latent + rotary), torch.stack([own[-1] for own in problem.slots])

    def step(q, data, scales, layout, kv, slots):
        cache = mla.KVCache(data, format, scales=scales, latent=latent)
        mla.append(cache, kv, slots)
        again = mla.quantize(mla.dequantize(cache, slots), format, latent=latent)
        return mla.decode(q, cache, layout, softmax_scale=0.05) * 2, mla.dequantize(again) * 2

    inputs = problem.q, problem.cache.data, problem.cache.scales, problem.layout, kv, slots
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for got, want in zip(compiled(*device.put(inputs)), step(*HOST.put(inputs)), strict=True):
        assert_close(got, want.double())


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mla.KVCache(zeros(3, 320)), "512, 544 or 576 .* pass latent"),
        (lambda: mla.KVCache(zeros(3, 576), latent=256), "256, 288 or 320 .* latent=256"),
        (lambda: mla.KVCache(zeros(3, 448), latent=384), "latent is 384; expected 128, 256 or 512"),
        (lambda: mla.KVCache(zeros(3, 512), latent=0), "latent is 0"),
        (lambda: mla.KVCache(zeros(3, 512), latent=512.0), "latent is a float"),
        (lambda: mla.KVCache(zeros(3, 256), rope=zeros(3, 16)), "rope has shape .* 0, 32 or 64"),
        (lambda: mla.KVCache(zeros(3, 256), rope=zeros(3, 64), latent=128), "data has shape .* 128"),
        (lambda: mla.KVCache(zeros(3, 528, dtype=torch.uint8), "fp8_block"), "592 or 656 .* pass latent"),
        (lambda: mla.KVCache.empty(1, 1, "bf16", rotary=16), "rotary is 16; expected 0, 32 or 64"),
        (lambda: mla.KVCache.empty(1, 1, "fp8_block", latent=256), "latent is 256; expected 512 for format"),
        (
            lambda: mla.KVCache.empty(1, 1, "fp8_v4", rotary=64),
            "rotary is 64; expected 0 for format 'fp8_v4'",
        ),
        (lambda: mla.quantize(zeros(3, 320), "fp8"), "kv has 320 values a token, and latent is 512"),
        (lambda: mla.quantize(zeros(3, 576), "fp8_v4"), r"holds latent \+ rotary values of 512 \+ 0"),
        (lambda: mla.quantize((zeros(3, 288), zeros(3, 32)), "fp8", latent=256), "last axis of 256"),
    ],
)
def test_a_width_that_is_not_served_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
