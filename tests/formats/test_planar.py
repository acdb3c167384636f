"""DeepSeek-V4's pages, and the 656-byte token with fnuz codes, against FlashMLA's layout of their bytes."""

import pickle
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, ints, storage_of

import mixed_mla as mla
from mixed_mla.testing import make_problem


def planes(pages):
    """Views of `[pages, size, 576]` and `[pages, size, 8]`."""
    size, flat = pages.shape[1], pages.flatten(1)
    return flat[:, : 576 * size].unflatten(1, (size, 576)), flat[:, 576 * size :].unflatten(1, (size, 8))


def values_in(pages):
    tokens, scales = planes(pages)
    codes = tokens[..., :448].view(torch.float8_e4m3fn).double()
    factors = (2.0 ** (scales[..., :7].double() - 127)).repeat_interleave(64, -1)
    return torch.cat([codes * factors, tokens[..., 448:].contiguous().view(torch.bfloat16).double()], -1)


@pytest.mark.parametrize("page_size", [1, 2, 64])
def test_append_writes_flashmlas_bytes_and_no_others(target, page_size):
    cache = mla.KVCache.empty(3, page_size, "fp8_v4")
    assert cache.data.shape == (3, page_size, 584) and cache.scales is None
    assert cache.data.stride(0) == -(-584 * page_size // 576) * 576
    storage_of(cache.data).fill_(0x55)
    values = (torch.randn(2, 512) * torch.tensor([[1e-3], [300]])).bfloat16().float()
    slots, written = ints([3 * page_size - 1, page_size]), target.put(cache)
    mla.append(written, *target.put((values, slots)), backend=target.backend)

    blocks = values[:, :448].unflatten(1, (7, 64))
    exponents = (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=1e-4).log2().ceil()
    codes = (blocks / 2**exponents).flatten(1).to(torch.float8_e4m3fn).view(torch.uint8)
    (tokens, scales), where = planes(cache.data), (slots // page_size, slots % page_size)
    tokens[where] = torch.cat([codes, values[:, 448:].bfloat16().view(torch.uint8)], 1)
    scales[..., :7][where] = (exponents[..., 0] + 127).to(torch.uint8)
    assert_same_bits(storage_of(written.data), storage_of(cache.data))
    read = mla.dequantize(written, target.put(slots), dtype=torch.float32, backend=target.backend)
    assert_same_bits(read, values_in(cache.data)[where].float())


@pytest.mark.parametrize(
    ("layout", "page_size", "heads"), [("sparse", 2, 64), ("paged", 64, 16), ("sparse", 61, 32)]
)
@pytest.mark.parametrize("magnitude", [1e-4, 1, 1e6])
def test_decode_reads_pages_in_place(target, layout, page_size, heads, magnitude):
    sizes = {"layout": layout, "page_size": page_size, "heads": heads}
    problem = make_problem("fp8_v4", [150, 0, 9], magnitude=magnitude, score_std=3, **sizes)
    planes(problem.cache.data)[1][..., 7] = 0xFF
    used = torch.cat(problem.slots)
    assert torch.equal(
        mla.dequantize(problem.cache, used).double(), values_in(problem.cache.data).flatten(0, 1)[used]
    )
    target.check(problem)


@pytest.mark.parametrize("format", ["fp8_v4", "fp8_block_fnuz"])
@pytest.mark.parametrize("gain", [1e-5, 1e3])
@pytest.mark.parametrize("part", [slice(64, 128), slice(448, None)], ids=["a_block", "the_end"])
def test_parts_of_a_token_may_differ_in_size(target, format, gain, part):
    problem = make_problem(format, [70], layout="paged")
    values = mla.dequantize(problem.cache, problem.slots[0], dtype=torch.float32)
    values[:, part] *= gain
    mla.append(problem.cache, values, problem.slots[0])
    target.check(replace(problem, softmax_scale=problem.softmax_scale / max(gain, 1)))


@pytest.mark.parametrize("byte", [3, 500, 576 * 64 + 6], ids=["code", "bf16", "scale"])
@pytest.mark.emulated(None)
def test_a_nan_in_a_token_reaches_its_request_alone(target, byte):
    problem = make_problem("fp8_v4", [9, 9], layout="paged")
    problem.cache.data[problem.slots[0][0] // 64].view(-1)[byte : byte + 2] = 0xFF
    out, _ = target.decode(problem)
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_pages_are_saved_whole():
    cache = mla.KVCache.empty(2, 3, "fp8_v4")
    mla.append(cache, torch.randn(6, 512), torch.arange(6))
    assert_same_bits(mla.dequantize(pickle.loads(pickle.dumps(cache))), mla.dequantize(cache))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.zeros(6, 584, dtype=torch.uint8), r"expected \[pages, page_size, 584\]"),
        (torch.zeros(2, 3, 576, dtype=torch.uint8), r"\[..., 576\] beside scales"),
        (torch.zeros(2, 3, 592, dtype=torch.uint8)[..., :584], "a page is one run of bytes"),
        (torch.zeros(2, 3, 584), "dtype torch.float32"),
    ],
)
def test_what_cannot_be_planar_pages_is_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mla.KVCache(data, "fp8_v4")


def test_fnuz_codes_in_the_656_byte_token():
    values = torch.randn(3, 576).bfloat16().float()
    data = mla.quantize(values, "fp8_block_fnuz").data
    codes, scales = data[:, :512].view(torch.float8_e4m3fnuz).float(), data[:, 512:528].view(torch.float32)
    peaks = codes.unflatten(1, (4, 128)).abs().amax(2)
    assert ((peaks >= 120) & (peaks <= 240)).all()
    cache = mla.KVCache(data.view(torch.float8_e4m3fnuz), "fp8_block")
    want = torch.cat([codes * scales.repeat_interleave(128, 1), values[:, 512:]], 1)
    assert cache.format == "fp8_block_fnuz"
    assert_same_bits(mla.dequantize(cache, dtype=torch.float32), want)
