"""What only a card can show of the Triton back end."""

from dataclasses import replace

import pytest
from support import assert_same_bits, every_format, spread

import mixed_mla as mla
from mixed_mla.runtime import dispatch
from mixed_mla.testing import make_problem


@pytest.fixture
def card(gpu):
    if gpu.backend != "triton":
        pytest.skip("tests the Triton back end")
    yield gpu
    dispatch.forget()


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "fp8_v4", "mxfp4"])
def test_the_decoders_of_other_cards_run_on_this_one(card, monkeypatch, arch, format):
    from mixed_mla.backends.triton import jit
    from mixed_mla.backends.triton.formats import TRAITS

    here = jit.describe(card.device)[0]
    if here.startswith("gfx"):
        pytest.skip("needs an NVIDIA card")
    decoder = TRAITS[format].decoder_on(arch)
    monkeypatch.setitem(TRAITS, format, replace(TRAITS[format], decoder_on=lambda _: decoder))
    dispatch.forget()
    card.check(make_problem(format, [700, 0, 9], score_std=30))


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block", "mxfp4"])
def test_the_tall_programs_of_other_cards_run_on_this_one(card, monkeypatch, arch, format):
    from mixed_mla.backends.triton import jit, launch, shapes

    if jit.describe(card.device)[0] != "sm_90":
        pytest.skip("needs an sm_90 card")
    monkeypatch.setenv("DISABLE_MMA_V3", "1")  # they have no wgmma
    monkeypatch.setattr(launch, "Shape", lambda **fields: shapes.Shape(**fields | {"arch": arch}))
    dispatch.forget()
    card.check(make_problem(format, [700, 0, 9], heads=40, q_len=3, layout="paged", score_std=30))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_an_invariant_request_keeps_its_bits_whether_it_is_spread_or_not(card, format, heads):
    problem = make_problem(format, [9000], heads=heads, layout="paged", score_std=3)
    alone = card.check(problem, batch_invariant=True)
    table, lengths = (x.repeat_interleave(300, 0) for x in problem.layout.tensors[1:])
    crowd = replace(problem, q=problem.q.repeat(300, 1, 1), layout=mla.Paged(table, lengths))
    for got, want in zip(card.decode(crowd, batch_invariant=True), alone, strict=True):
        assert_same_bits(got, want.expand_as(got))


@every_format
def test_it_takes_the_unaligned_query_that_the_hopper_back_end_declines(card, format):
    problem = make_problem(format, [700, 9])
    q = spread(problem.q, gap=2, start=6)
    placed = card.put(replace(problem, q=q))
    assert "triton runs" in mla.explain(placed.q, placed.cache, placed.layout)
    card.check(problem, q=q)
