"""The MI355X kernel's machine code on the emulator, beyond what every back end is asked."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from leaderboard import task
from support import AMD, assert_same_bits, assert_solves, has_amd_emulator, spread, with_tensors

from mixed_mla.cli import check, export, machine, main
from mixed_mla.formats.elements import E2M1_SIZES
from mixed_mla.testing import make_problem

if not has_amd_emulator():
    pytest.skip("needs the emulator: see docs/cdna4.md", allow_module_level=True)

import amd
import triton
import triton.language as tl

from mixed_mla.backends.cdna4 import plan
from mixed_mla.backends.triton import jit
from mixed_mla.backends.triton.arguments import pointer

every_format = pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
every_addressing = pytest.mark.parametrize(
    "placing",
    [{}, {"layout": "paged", "page_size": 128}, {"layout": "page_list", "page_size": 3}],
    ids=["contiguous", "pages of 128", "pages of 3"],
)


@pytest.fixture
def card():
    with amd.Card(sms=1).plugged_in() as card:
        yield card


@every_format
@every_addressing
def test_long_ragged_and_empty_requests_among_nan(card, format, placing):
    """The first two splits go round the main loop several times."""
    AMD.check(make_problem(format, [2500, 0, 1, 129, 64], score_std=4, **placing))


@every_format
@every_addressing
def test_128_heads_and_causal_queries(card, format, placing):
    card.sms = 9
    AMD.check(make_problem(format, [200, 1], heads=128, **placing))
    card.sms = 1
    AMD.check(make_problem(format, [1030, 2, 66], heads=5, q_len=[3, 4, 7], **placing))


@every_format
@pytest.mark.parametrize("workers", [6, 18])
def test_a_tree_of_partials_gives_the_same_bits_in_any_order_of_arrival(card, format, workers):
    card.sms = workers if format == "bf16" else workers // 2
    problem = make_problem(format, [workers * (128 if format == "mxfp4" else 64) - 5], score_std=4)
    first, _ = AMD.check(problem)
    with mock.patch.object(
        amd.emu, "itertools", mock.Mock(product=lambda z, y, x: [(0, 0, i) for i in x][::-1])
    ):
        assert_same_bits(AMD.check(problem)[0], first)


@every_format
@every_addressing
def test_no_load_touches_a_slot_that_is_not_the_requests(card, monkeypatch, format, placing):
    problem = make_problem(format, [777], **placing)
    cache = problem.cache
    scales = spread(cache.scales, gap=1, start=3) if format == "mxfp4" else cache.scales
    problem = replace(problem, cache=with_tensors(cache, data=spread(cache.data), scales=scales))
    loaded = set()

    def watch(addresses, size):
        loaded.update(address + byte for address in set(addresses.tolist()) for byte in range(size))

    monkeypatch.setattr(amd.memory, "watchers", [watch])
    out = problem.decode(backend="cdna4")
    assert_solves(problem, out)
    for tensor in [problem.cache.data, *[scales] * (format == "mxfp4")]:
        storage = tensor.untyped_storage()
        places = torch.arange(storage.nbytes()).view(-1, tensor.itemsize)
        cells = places[:, 0].clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        own = cells.flatten(0, -2)[problem.slots[0]].flatten()[:, None] + torch.arange(tensor.itemsize)
        inside = {x - storage.data_ptr() for x in loaded if 0 <= x - storage.data_ptr() < storage.nbytes()}
        assert inside == set(own.flatten().tolist())


def test_the_emulator_shows_a_copy_that_no_wait_has_covered(card, monkeypatch):
    monkeypatch.setattr(amd.memory, "in_flight", amd.memory.defaultdict(lambda: amd.memory.deque(maxlen=0)))
    assert AMD.decode(make_problem("bf16", [9]))[0].isnan().all()


@every_format
def test_the_exported_file_solves_the_task_on_its_own(card, tmp_path, format):
    (path := tmp_path / "submission.py").write_text(export.source(format, "cdna4"))
    names = {"__name__": __name__}
    exec(compile(path.read_text(), path, "exec"), names)
    names.update(load=plan.load, describe=jit.describe)
    data, problems = task([900, 70, 5], [1, 2, 0])
    assert_solves(problems[format], names["custom_kernel"](data))


def test_check_tries_it_beside_the_default(card, monkeypatch, capsys):
    monkeypatch.setattr(machine, "gpu", lambda: None)
    monkeypatch.setattr(check, "LAYOUTS", check.LAYOUTS | {"paged": {"heads": 32, "page_size": 64}})
    for name, value in {"LENGTHS": (0, 1, 70), "LONG": (300,), "REPEATS": 1}.items():
        monkeypatch.setattr(check, name, value)
    assert main(["check"]) == 0
    assert "Tested the cdna4 back end.\nAll 15 checks passed" in capsys.readouterr().out


@triton.jit
def scaled_dot(
    a: tl.int64, a_scales: tl.int64, b: tl.int64, b_scales: tl.int64, out: tl.int64, C: tl.constexpr
):
    rows, blocks = tl.arange(0, C.size)[:, None], tl.arange(0, 16)[None, :]
    A: tl.constexpr = 512 if C.left == "e4m3" else 256
    B: tl.constexpr = 512 if C.right == "e4m3" else 256
    left = tl.load(pointer(a, tl.uint8) + rows * A + tl.arange(0, A)[None, :])
    right = tl.load(pointer(b, tl.uint8) + rows * B + tl.arange(0, B)[None, :])
    left_scales = tl.load(pointer(a_scales, tl.uint8) + rows * 16 + blocks)
    right_scales = tl.load(pointer(b_scales, tl.uint8) + rows * 16 + blocks)
    product = tl.dot_scaled(left, left_scales, C.left, right.T, right_scales, C.right)
    tl.store(pointer(out, tl.float32) + rows * C.size + rows.T, product)


@pytest.mark.parametrize(
    ("size", "left", "right"), [(16, "e4m3", "e4m3"), (16, "e4m3", "e2m1"), (32, "e2m1", "e2m1")]
)
def test_our_reading_of_the_scaled_instruction_agrees_with_tritons_own_use_of_it(card, size, left, right):
    """Triton chooses the layouts here, as it does for kernels that have run on the card."""
    tensors, values = [], []
    for element in left, right:
        scales = torch.randint(124, 130, (size, 16), dtype=torch.uint8)
        if element == "e4m3":
            codes = torch.randn(size, 512).to(torch.float8_e4m3fn)
            plain = codes.double()
        else:
            codes = torch.randint(256, (size, 256), dtype=torch.uint8)
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
            plain = torch.tensor([*E2M1_SIZES, *(-x for x in E2M1_SIZES)]).double()[nibbles]
        tensors += codes, scales
        values.append(plain * 2 ** (scales.double() - 127).repeat_interleave(32, 1))
    constant = type("Constant", (), {"size": size, "left": left, "right": right})()
    options = {"num_warps": 4, "matrix_instr_nonkdim": size}
    code = jit.compile_kernel(scaled_dot, constant, "gfx950", **options).asm["amdgcn"]
    assert f"v_mfma_scale_f32_{size}x{size}" in code
    out = torch.empty(size, size)
    card.load(scaled_dot, constant, None, **options)((1, 1, 1), *(x.data_ptr() for x in (*tensors, out)))
    torch.testing.assert_close(out.double(), values[0] @ values[1].T, atol=1e-2, rtol=1e-5)
