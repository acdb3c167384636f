"""int6 in Triton's interpreter: tokens that have a power of two each, and NVIDIA's decoder too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import INTERPRETED, assert_close, assert_same_bits, assert_solves

import mixed_mla as mla
from mixed_mla.testing import make_problem

interpreter = pytest.importorskip("interpreter")
tl = pytest.importorskip("triton.language")
launch = pytest.importorskip("mixed_mla.backends.triton.launch")
Card = interpreter.Card

UNIT = 63  # the last byte of a token whose power is 1


def halves(word):
    return np.atleast_1d(word).view(np.float16).astype(np.float64)


def lop3(a, b, c, table):
    cases = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum(case for i, case in enumerate(cases) if table[0] >> i & 1)


PTX = {
    "mov.b32": lambda a: a,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "lop3.b32": lop3,
    "mul.rn.f16x2": lambda a, b: (halves(a) * halves(b)).astype(np.float16).view(np.uint32),
    "fma.rn.f16x2": lambda a, b, c: (halves(a) * halves(b) + halves(c)).astype(np.float16).view(np.uint32),
}


def run_ptx(text, constraints, arguments, dtype, **_):
    """On pairs of neighbours."""
    if "exit;" in text:  # only a short cut
        return None
    known = {f"${i}": np.array(x.handle.data).ravel().view(np.uint32) for i, x in enumerate(arguments, 1)}
    for line in text.split(";")[1:-1]:
        opcode, target, *names = line.replace(",", " ").split()
        sources = [known[x] if x in known else np.full_like(known["$1"], int(x, 0)) for x in names]
        known[target] = PTX[opcode](*sources)
    values = known["$0"].view(np.float16).reshape(arguments[0].handle.data.shape)
    return tl.tensor(interpreter.TensorHandle(values, dtype), arguments[-1].type)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_any_codes_and_ratios_decode_exactly(monkeypatch, arch):
    """A request of one token returns it, and an fp16 holds that."""
    monkeypatch.setattr(interpreter, "_gfx950_conversion", run_ptx)
    problem = make_problem("int6", [1, 1, 1], heads=1)
    problem = replace(problem, q=problem.q.half())
    problem.cache.data.random_(256)[:, -1] = UNIT
    with Card(arch, sms=1).plugged_in():
        out, _ = INTERPRETED.check(problem)
    assert_same_bits(
        out[:, 0], mla.dequantize(problem.cache, torch.cat(problem.slots), dtype=out.dtype)[:, :512]
    )


@pytest.mark.parametrize(
    ("least", "greatest", "gain"), [(-63, -60, 2.0**55), (96, 100, 2.0**-105), (-63, 122, 0)]
)
def test_tokens_of_any_size_share_a_softmax(least, greatest, gain):
    """The larger come later, in another tile, and must leave the mass of the smaller."""
    problem = make_problem("int6", [140], heads=2)
    early, late = problem.slots[0].split(128)
    problem.cache.data[early, -1], problem.cache.data[late, -1] = UNIT + least, UNIT + greatest
    problem = replace(problem, q=problem.q * gain, sinks=torch.tensor([5.0, -1.0]))
    with Card(sms=1).plugged_in():
        INTERPRETED.check(problem)


def test_a_score_that_swallows_the_exponent_still_picks_its_token():
    problem = make_problem("int6", [70], heads=2)
    problem.cache.data[:, -1] = UNIT + 40
    with Card(sms=1).plugged_in():
        out, _ = INTERPRETED.decode(problem)
    assert_close(problem.split(out)[0], next(iter(problem.expected()))[0])


def test_an_exponent_that_stands_for_nan_spoils_its_request_alone():
    problem = make_problem("int6", [3, 3, 3], heads=1, rotary=0)
    problem.cache.data[[problem.slots[0][1], problem.slots[2][0]], -1] = torch.tensor([191, 255]).byte()
    with Card(sms=1).plugged_in():
        out, lse = INTERPRETED.decode(problem)
    assert out[::2].isnan().all() and lse[::2].isnan().all()
    assert_solves(problem, out, lse, but=[0, 2])


def test_folded_pieces_put_their_runs_of_columns_in_order(monkeypatch):
    monkeypatch.setattr(launch.plan, "STRETCH", 64)
    with Card(sms=4).plugged_in():
        INTERPRETED.check(make_problem("int6", [250], heads=1), batch_invariant=True)


@pytest.mark.parametrize("rotary", [0, 64])
def test_append_and_dequantize_match_the_definition_at_the_extremes(rotary):
    kv = torch.randn(7, 512 + rotary) * 2.0 ** torch.tensor([-140, -70, 0, 0, 0, 0, 124])[:, None]
    kv[2, :64], kv[2, 64:128], kv[2, 128:192], kv[2, -1] = -0.0, 1e-9, 4.0, 1000.0
    kv[3, -1], kv[4, 0], kv[5], kv[6, 0] = torch.inf, torch.nan, 0, torch.finfo().max
    slots = torch.arange(len(kv))
    got, want = (mla.KVCache.empty(1, len(kv), "int6", rotary=rotary) for _ in range(2))
    got.data.fill_(0xAA)
    mla.append(want, kv, slots)
    with Card().plugged_in():
        mla.append(got, kv, slots, backend="triton")
        values = mla.dequantize(got, slots, dtype=kv.dtype, backend="triton")
    assert_same_bits(got.data, want.data)
    assert_same_bits(values, mla.dequantize(want, slots, dtype=kv.dtype))
