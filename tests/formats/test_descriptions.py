"""A format's codec follows from its description."""

from dataclasses import replace

import pytest
import torch
from support import assert_same_bits

import mixed_mla as mla
from mixed_mla.formats import FORMATS, SIZED
from mixed_mla.runtime import dispatch

FP8_BLOCK, MXFP4 = FORMATS["fp8_block"], FORMATS["mxfp4"]
# None of these is a format of ours.
OTHERS = [
    replace(MXFP4, name="finer", blocks=replace(MXFP4.blocks, size=16, peak=6)),
    replace(FP8_BLOCK, name="shorter", blocks=replace(FP8_BLOCK.blocks, size=64)),
]


@pytest.fixture(params=OTHERS, ids=lambda format: format.name)
def other(request, target, monkeypatch):
    """It is in the table, and on the back ends' lists."""
    monkeypatch.setitem(FORMATS, request.param.name, request.param)
    for widths in request.param.holds:
        monkeypatch.setitem(SIZED, (request.param.name, *widths), replace(request.param, widths=widths))
    for backend in map(dispatch.load, {"cpu", target.backend}):
        serves = replace(backend.SERVES, formats=(request.param.name,), widths=None)
        monkeypatch.setattr(backend, "SERVES", serves)
    yield request.param
    dispatch.forget()


@pytest.mark.emulated(None)
def test_append_and_dequantize_need_only_a_description(target, other):
    kv, options = torch.randn(3, other.widths.total), {"backend": target.backend}
    cache = mla.quantize(target.put(kv), other.name, **options)
    want = mla.quantize(kv, other.name, backend="cpu")
    assert_same_bits(cache.data.view(torch.uint8), want.data.view(torch.uint8))
    back = mla.dequantize(cache, dtype=torch.float32, **options)
    assert_same_bits(back, mla.dequantize(want, dtype=torch.float32, backend="cpu"))
    assert (back.cpu() - kv).norm() < (0.12 if other.element.bits == 4 else 0.03) * kv.norm()
