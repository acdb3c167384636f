"""A format's codec follows from its description, and a token's widths from its cache."""

from dataclasses import replace

import pytest
import torch
from support import HOST, assert_same_bits, ints

import mixed_mla as mla
from mixed_mla.formats import FORMATS, Widths, elements
from mixed_mla.runtime import dispatch
from mixed_mla.testing import make_problem

FP8, FP8_BLOCK, MXFP4 = (FORMATS[name] for name in ("fp8", "fp8_block", "mxfp4"))
# None of these is a format of ours.
OTHERS = [
    replace(FP8, name="narrow", widths=Widths(256, 32)),
    replace(MXFP4, name="finer", blocks=replace(MXFP4.blocks, size=16, peak=6)),
    replace(FP8_BLOCK, name="fnuz", element=elements.E4M3_FNUZ, blocks=replace(FP8_BLOCK.blocks, peak=240)),
]


@pytest.fixture(params=OTHERS, ids=lambda format: format.name)
def other(request, target, monkeypatch):
    """It is in the table, and on the back ends' lists."""
    monkeypatch.setitem(FORMATS, request.param.name, request.param)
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


def test_only_the_back_ends_list_knows_the_widths(target, monkeypatch):
    monkeypatch.setitem(FORMATS, "bf16", replace(FORMATS["bf16"], widths=Widths(256, 32)))
    problem = make_problem("bf16", [70, 9])
    if target != HOST:
        with pytest.raises(ValueError, match="does not implement tokens of 256 latent and 32 rotary values"):
            target.put(problem).decode(backend=target.backend)
        return
    out = mla.decode(problem.q, problem.cache, mla.Ragged(ints([0, 70, 79])), softmax_scale=0.1)
    keys = problem.cache.data[:70].double()
    want = (0.1 * problem.q[0].double() @ keys.T).softmax(-1) @ keys[:, :256]
    assert (out[0] - want).norm() < 5e-3 * want.norm()
