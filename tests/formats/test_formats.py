"""Each format byte by byte, and quantize, append and dequantize against the definitions in `formats`."""

import numpy as np
import pytest
import torch
from support import (
    HOST,
    assert_same_bits,
    every_format,
    ints,
    pair,
    rope_apart,
    spread,
    storage_of,
    with_tensors,
)

import mixed_mla as mla
from mixed_mla import formats

NAN, INF = torch.nan, torch.inf
every_float = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def token(values, at=0):
    kv = torch.zeros(1, 576)
    kv[0, at : at + len(values)] = torch.tensor(values)
    return kv


def hex_of(tensor):
    return bytes(tensor.view(torch.uint8).cpu().flatten().tolist()).hex(" ")


def from_hex(text, size):
    return ints([list(bytes.fromhex(text).ljust(size, b"\0"))], torch.uint8)


def quantize(target, kv, format, **options):
    return mla.quantize(target.put(kv), format, backend=target.backend, **target.put(options))


def dequantize(target, cache, slots=None, dtype=torch.float32):
    return mla.dequantize(target.put(cache), target.put(slots), dtype=dtype, backend=target.backend).cpu()


@pytest.mark.parametrize(
    ("format", "values", "expected"),
    [
        ("bf16", [1, -2, -0.0, INF], "80 3f 00 c0 00 80 80 7f"),
        ("bf16", [1 + 2**-8, 1 + 3 * 2**-8], "80 3f 82 3f"),
        ("fp16", [1, -2, 65504, 2**-24], "00 3c 00 c0 ff 7b 01 00"),
        ("fp16", [1 + 2**-11, 1 + 3 * 2**-11, 1e6], "00 3c 02 3c 00 7c"),
        ("fp8", [0, -0.0, 1, -1.5, 448, 2**-6, 2**-9], "00 80 38 bc 7e 08 01"),
        ("fp8", [17, 19, 2**-10, 3 * 2**-10, 17.001], "58 5a 00 02 59"),
        ("fp8", [449, 480, 1e30, INF, -INF], "7e 7e 7e 7e fe"),
        ("fp8_fnuz", [0, -0.0, -1e-9, 1, -1.5, 240, 2**-7, 2**-10], "00 00 00 40 c4 7f 08 01"),
        ("fp8_fnuz", [17, 19, 2**-11, 3 * 2**-11, 17.001], "60 62 00 02 61"),
        ("fp8_fnuz", [241, 448, INF, -INF, NAN], "7f 7f 7f ff 80"),
        (
            "mxfp4",
            [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6],
            "10 32 54 76 98 ba dc fe",
        ),
        ("mxfp4", [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], "20 42 64 76"),
        ("mxfp4", [0.26, 0.74, 1.26, 1.74, 2.51, 3.49, 5.01, -6.99], "11 33 55 f7"),
    ],
)
def test_values_round_to_the_nearest_code_with_ties_to_even(target, format, values, expected):
    cache = quantize(target, token(values), format, scale=1.0 if format.startswith("fp8") else None)
    data = cache.data.view(torch.uint8)
    assert hex_of(data) == hex_of(from_hex(expected, data.shape[1]))


@pytest.mark.parametrize(
    ("peak", "scale", "code"),
    [
        (0, 0, 0),
        (1, 125, 6),
        (3.49, 126, 7),
        (3.5, 127, 6),
        (6.99, 127, 7),
        (7, 128, 6),
        (-(2.0**20), 145, 14),
        (2.0**-126, 0, 4),
        (3.4e38, 252, 7),
        (INF, 255, 0),
        (NAN, 255, 0),
    ],
)
def test_an_mxfp4_scale_puts_its_blocks_peak_between_three_and_a_half_and_seven(target, peak, scale, code):
    cache = quantize(target, token([float(peak)], at=64), "mxfp4")
    assert cache.scales.cpu().tolist() == [[0, 0, scale] + [0] * 15]
    assert cache.data.cpu().tolist() == [[0] * 32 + [code] + [0] * 255]


def test_fp8_block_holds_codes_then_scales_then_the_rotary_part(target):
    kv = token([448, -1, 17]) + token([-7, 0.25], at=128) + token([896], at=511) + token([1, -2], at=512)
    data = quantize(target, kv, "fp8_block").data[0]
    assert hex_of(data[:4]) == "7e b8 58 00" and hex_of(data[128:131]) == "fe 58 00"
    assert hex_of(data[256:512]) == "00 " * 255 + "7e"
    assert data[512:528].view(torch.float32).tolist() == [1, 2**-6, 2**-100, 2]
    assert hex_of(data[528:]) == "80 3f 00 c0" + " 00" * 124


@pytest.mark.parametrize(
    ("peak", "scale"),
    [(1, 2**-8), (1.75, 2**-8), (1.7500001, 2**-7), (-449, 2), (1e-40, 2**-100), (3e38, 2.0**120)],
)
def test_an_fp8_block_scale_is_the_least_power_of_two_that_fits_its_peak(target, peak, scale):
    """FlashMLA's reader for Blackwell keeps only a scale's exponent."""
    data = quantize(target, token([float(peak)], at=130), "fp8_block").data[0]
    assert data[516:520].view(torch.float32).item() == scale


@pytest.mark.parametrize("shape", [(8, 36), (8, 1, 36), (8, 40)], ids=str)
def test_fp4_with_a_scale_for_each_16_values_is_not_taken_for_mxfp4(shape):
    data, scales = torch.zeros(8, 1, 288, dtype=torch.uint8), torch.zeros(shape, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"each 16 values.*'mxfp4_16'.*scales\[\.\.\., :18\]"):
        mla.KVCache(data, "mxfp4", scales=scales)
    assert mla.KVCache(data, "mxfp4", scales=scales[..., :18]).format == "mxfp4"
    assert mla.KVCache(data, "mxfp4_16", scales=scales).format == "mxfp4_16"


@pytest.mark.parametrize(
    ("format", "data", "scales", "expected"),
    [
        ("fp8", "80 38 7e fe 01 7f ff", 0.5, [-0.0, 0.5, 224, -224, 2**-10, NAN, NAN]),
        ("fp8_fnuz", "80 38 7e fe 01 7f ff", 0.5, [NAN, 0.25, 112, -112, 2**-11, 120, -120]),
        ("mxfp4", "10 32 54 76 98 fe", "81", [0, 2, 4, 6, 8, 12, 16, 24, -0.0, -2, -16, -24]),
        ("mxfp4", "42", "00", [2**-127, 2**-126]),
        ("mxfp4", "12", "fe", [2.0**127, 2.0**126]),
        ("mxfp4", "10", "ff", [NAN] * 32),
    ],
)
def test_bytes_stand_for_their_published_values(target, format, data, scales, expected):
    scales = from_hex(scales, 18) if format == "mxfp4" else torch.tensor([scales])
    cache = mla.KVCache(from_hex(data, formats.FORMATS[format].token_bytes), format, scales=scales)
    assert_same_bits(dequantize(target, cache), token(expected))


@every_format
def test_a_group_of_zeros_comes_back_as_zeros(target, format):
    kv = torch.randn(3, 576)
    kv[0], kv[1, 128:256] = 0, 0
    for values in kv, torch.zeros_like(kv):
        back = mla.dequantize(quantize(target, values, format), backend=target.backend).cpu()
        assert back.isfinite().all() and not back[values == 0].any()


@every_format
def test_nan_survives_quantize_and_spoils_only_the_values_that_share_its_scale(target, format):
    kv = torch.randn(2, 576)
    kv[1, 170] = NAN
    back = mla.dequantize(quantize(target, kv, format), backend=target.backend).cpu()
    shared = {"mxfp4": (160, 192), "mxfp4_16": (160, 176), "fp8_block": (128, 256), "int6": (0, 576)}
    begin, end = shared.get(format.removesuffix("_fnuz"), (170, 171))
    assert back.isnan().nonzero().tolist() == [[1, at] for at in range(begin, end)]


@pytest.mark.parametrize(
    ("format", "bound"),
    [
        *(("bf16", 2e-3), ("fp16", 3e-4), ("mxfp4", 0.12), ("mxfp4_16", 0.12)),
        *((format, 0.03) for format in ("fp8", "fp8_fnuz", "fp8_block", "int6")),
    ],
)
def test_a_round_trip_loses_only_what_the_format_must(target, format, bound):
    kv = torch.randn(64, 576)
    back = mla.dequantize(quantize(target, kv, format), dtype=torch.float32, backend=target.backend)
    assert (back.cpu() - kv).norm() <= bound * kv.norm()


@pytest.mark.parametrize(("format", "largest"), [("fp8", 448), ("fp8_fnuz", 240)])
def test_the_default_fp8_scale_just_fits_the_largest_finite_value(target, format, largest):
    kv = token([3, INF, NAN]) + token([-largest / 4], at=570)
    assert [quantize(target, form, format).scales.item() for form in (kv, pair(kv))] == [0.25, 0.25]


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), torch.tensor(2.0), torch.tensor([2.0])], ids=repr)
def test_a_given_fp8_scale_is_a_number_or_a_tensor(target, scale):
    cache = quantize(target, token([2]), "fp8", scale=scale)
    assert (cache.scales.item(), hex_of(cache.data[0, :1])) == (2, "38")


def awkward(dtype):
    """Every 16-bit pattern, in order and shuffled; exact ties; and ordinary values at every size."""
    patterns = (
        torch.arange(114 * 576).short().view(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    )
    ties = torch.randint(-28, 29, (16, 576)) / 4
    sizes = 2.0 ** torch.linspace(-140, 126, 80)[:, None]
    parts = patterns, patterns[torch.randperm(len(patterns))], ties, torch.randn(80, 576) * sizes
    return torch.cat([part.view(-1, 576).to(dtype) for part in (*parts, torch.randn(31, 576))])


def assert_same_tokens(got, want, format):
    """Bytes `[tokens, token_bytes]`, NaN payloads aside."""
    got, dtype = got.view(torch.uint8).cpu(), formats.FORMATS[format].dtypes[0]
    fields = [(0, None, dtype)]
    if format.startswith("fp8_block"):
        codes = formats.FORMATS[format].element.dtype
        fields = [(0, 512, codes), (512, 528, torch.float32), (528, None, torch.bfloat16)]
    for begin, end, dtype in fields:
        assert_same_bits(got[:, begin:end].view(dtype), want[:, begin:end].view(dtype))


@every_format
@every_float
def test_quantize_matches_the_definition_bit_for_bit(target, format, dtype):
    kv, encoding = awkward(dtype), formats.FORMATS[format]
    for scale in (torch.tensor([1.0]), torch.tensor([0.37])) if encoding.one_scale else (None,):
        cache = quantize(target, kv, format, scale=scale)
        tokens, block_scales = encoding.encode(kv.float(), scale)
        assert_same_tokens(cache.data, tokens, format)
        if block_scales is not None:
            assert_same_bits(cache.scales, block_scales)


@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])
def test_the_default_fp8_scale_has_the_same_bits_on_every_device(target, format):
    kv = torch.randn(5, 576)
    assert_same_bits(quantize(target, kv, format).scales, quantize(HOST, kv, format).scales)


def noise(format, *leading):
    """A cache of random bytes."""
    encoding = formats.FORMATS[format]
    sizes = encoding.token_bytes, encoding.scale_bytes
    data, blocks = (torch.randint(256, (*leading, n), dtype=torch.uint8) for n in sizes)
    scales = blocks if encoding.scales_apart else torch.tensor([0.37]) if encoding.one_scale else None
    return mla.KVCache(data.view(encoding.dtypes[0]), format, scales=scales)


def defined_values(cache):
    """`[slots, 576]` in float32, for a cache whose tensors are contiguous."""
    scales = cache.scales.flatten(0, -2) if cache.format.startswith("mxfp4") else cache.scales
    data = cache.data.view(torch.uint8)
    return formats.FORMATS[cache.format].decode(data.view(-1, data.shape[-1]), scales, torch.float32)


@every_format
@every_float
def test_dequantize_matches_the_definition_bit_for_bit(target, format, dtype):
    cache = noise(format, 201)
    assert_same_bits(dequantize(target, cache, dtype=dtype), defined_values(cache).to(dtype))


def strided(cache):
    scales = spread(cache.scales, gap=3, start=5) if cache.format.startswith("mxfp4") else cache.scales
    return with_tensors(cache, data=spread(cache.data), scales=scales)


def flat_scales(cache):
    scales = torch.nn.functional.pad(cache.scales.flatten(0, 1), (0, 6, 0, 3)).view(torch.float8_e8m0fnu)
    return with_tensors(cache, data=cache.data.view(torch.float4_e2m1fn_x2), scales=scales)


def flat(cache):
    scales = cache.scales.flatten(0, 1) if cache.format.startswith("mxfp4") else cache.scales
    return with_tensors(cache, data=cache.data.flatten(0, 1), scales=scales)


every_arrangement = pytest.mark.parametrize(
    ("format", "arrange"),
    [
        *((format, arrange) for format in formats.USUAL for arrange in (with_tensors, flat, strided)),
        *((format, rope_apart) for format in formats.USUAL if formats.FORMATS[format].separable),
        ("mxfp4", flat_scales),
        ("mxfp4_16", flat_scales),
    ],
)


@every_arrangement
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.emulated(6)
def test_dequantize_gathers_slots_or_reads_the_whole_cache(target, format, arrange, index_dtype):
    cache, slots = noise(format, 5, 6), ints([[29, 0, 7], [7, 6, 5]], index_dtype).T
    assert_same_bits(dequantize(target, arrange(cache), slots), defined_values(cache)[slots])
    assert_same_bits(dequantize(target, arrange(cache)).view(-1, 576), defined_values(cache))


@every_format
def test_dequantize_gives_zeros_for_padding_and_nan_outside_the_cache(target, format):
    cache = quantize(HOST, torch.randn(5, 6, 576), format)
    slots = ints([3, -1, 30, -2, 2**32 + 3, 2**32 - 1], torch.int64).repeat_interleave(2)[::2]
    values = dequantize(target, cache, slots)
    assert_same_bits(values[0], defined_values(cache)[3])
    assert not values[1].any() and values[2:].isnan().all()


@every_arrangement
@pytest.mark.parametrize(("form", "index_dtype"), [(spread, torch.int32), (pair, torch.int64)])
@pytest.mark.emulated(6)
def test_append_writes_its_slots_and_not_a_byte_more(target, format, arrange, form, index_dtype):
    kv, slots = torch.randn(6, 576).bfloat16(), ints([29, -1, 0, 12, 11, -1], index_dtype)
    cache = noise(format, 5, 6)
    placed = target.put(arrange(cache))
    every_other = slots.repeat_interleave(2)[::2]
    mla.append(placed, *target.put((form(kv), every_other)), backend=target.backend)

    tokens, block_scales = formats.FORMATS[format].encode(kv[slots >= 0].float(), cache.scales)
    cache.data.view(torch.uint8).view(30, -1)[slots[slots >= 0]] = tokens
    if block_scales is not None:
        cache.scales.view(30, -1)[slots[slots >= 0]] = block_scales
    for got, want in zip(placed.tensors, arrange(cache).tensors, strict=True):
        if want is not None:
            assert_same_bits(storage_of(got), storage_of(want))


@pytest.mark.parametrize("form", ["whole", "pair", "rope_apart"])
def test_append_from_a_view_of_the_same_cache_moves_the_tokens(target, form):
    count = 3000 if target.backend == "cpu" or target.on_gpu else 12  # more than are moved at once
    tokens = torch.randn(count + 5, 576).bfloat16()
    cache = target.put((rope_apart if form == "rope_apart" else with_tensors)(mla.KVCache(tokens)))
    kv = cache.data[:count]
    if form != "whole":
        kv = kv[:, :512], cache.rope[:count] if form == "rope_apart" else kv[:, 512:]
    mla.append(cache, kv, target.put(torch.arange(5, count + 5)), backend=target.backend)
    assert_same_bits(mla.dequantize(cache, backend=target.backend)[5:], tokens[:count])


@every_format
@pytest.mark.parametrize("slots", [[], [-1, -1]], ids=["no_tokens", "all_padding"])
def test_append_of_nothing_changes_nothing(target, format, slots):
    cache = noise(format, 2, 4)
    placed = target.put(cache)
    mla.append(placed, *target.put((torch.randn(len(slots), 576), ints(slots))), backend=target.backend)
    assert_same_bits(storage_of(placed.data), storage_of(cache.data))


@pytest.mark.parametrize("slot", [8, -2, 2**32 + 1])
def test_append_writes_nothing_for_a_slot_outside_the_cache(target, slot):
    """The CPU back end refuses the call. A kernel cannot, and skips the token."""
    pool = target.put(torch.zeros(4, 4, 576, dtype=torch.bfloat16))
    arguments = mla.KVCache(pool[1:3]), *target.put((torch.ones(2, 576), ints([5, slot], torch.int64)))
    want = torch.zeros(16, 576, dtype=torch.bfloat16)
    if target.backend == "cpu":
        with pytest.raises(ValueError, match=f"slots holds {slot}"):
            mla.append(*arguments, backend=target.backend)
    else:
        mla.append(*arguments, backend=target.backend)
        want[4 + 5] = 1
    assert torch.equal(pool.cpu().view(16, 576), want)


@every_format
@pytest.mark.parametrize("leading", [(), (0,), (1030,), (2, 0), (2, 3), (2, 3, 2)], ids=str)
def test_quantize_and_dequantize_keep_any_leading_shape(target, format, leading):
    kv = torch.randn(*leading, 576)
    cache = quantize(target, kv, format)
    back = mla.dequantize(cache, backend=target.backend)
    assert cache.data.shape[:-1] == leading and cache.format == format
    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    assert_same_bits(
        back, dequantize(HOST, quantize(HOST, kv.view(-1, 576), format), dtype=dtype).view(kv.shape)
    )


def test_append_takes_tokens_and_slots_of_any_leading_shape(target):
    cache = mla.KVCache.empty(3, 4, "bf16", device=target.device)
    kv, slots = target.put((torch.randn(3, 2, 576).bfloat16().transpose(0, 1), ints([[0, 5, 7], [11, 2, 3]])))
    mla.append(cache, kv, slots, backend=target.backend)
    assert_same_bits(mla.dequantize(cache, slots, backend=target.backend), kv)


def test_quantize_takes_latents_that_require_a_gradient(target):
    cache = mla.quantize(target.put(torch.randn(2, 576)).requires_grad_(), "fp8", backend=target.backend)
    assert not cache.data.requires_grad and not cache.scales.requires_grad


@every_format
def test_an_empty_cache_holds_zeros_in_its_formats_bytes(target, format):
    scale = 0.5 if format in ("fp8", "fp8_fnuz") else None
    cache = mla.KVCache.empty(3, 8, format, scale=scale, device=target.device)
    sizes = {"bf16": 1152, "fp16": 1152, "fp8": 576, "fp8_block": 656, "int6": 448, "mxfp4": 288}
    size = sizes[format.removesuffix("_fnuz").removesuffix("_16")]
    assert cache.data.view(torch.uint8).shape == (3, 8, size)
    assert (cache.format, cache.data.device) == (format, target.device)
    assert torch.equal(mla.dequantize(cache, backend=target.backend).cpu().float(), torch.zeros(3, 8, 576))
