"""Values on the device that point outside their tensors: decode survives them, and validate names them."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import UNWRITTEN, assert_close, assert_solves, every_layout, ints, token_bytes

import mixed_mla as mla
from mixed_mla import reference
from mixed_mla.testing import make_problem

INDPTR, INDICES, LENGTHS = range(3)
FAR = 2**32  # an int64 that would pass for a good value if it were cut to 32 bits

# The requests have 40, 600 and 70 tokens, in 3, 38 and 5 pages of 16. The cache has 48 pages, or 711 slots
# under Ragged. Each case: the layout, which of its tensors, the place, the value and the requests spoiled.
CASES = {
    "page_just_past_the_pool": ("paged", INDICES, (1, 20), 48, [1]),
    "page_far_past_the_pool": ("paged", INDICES, (1, 37), 2**31 - 1, [1]),
    "page_whose_slot_wraps": ("paged", INDICES, (1, 5), 2**28 + 1, [1]),
    "negative_page": ("paged", INDICES, (1, 0), -1, [1]),
    "int64_page": ("paged", INDICES, (1, 9), FAR + 2, [1]),
    "negative_int64_page": ("paged", INDICES, (1, 9), 2 - FAR, [1]),
    "length_just_past_the_table": ("paged", LENGTHS, 1, 39 * 16 + 1, [1]),
    "length_far_past_the_table": ("paged", LENGTHS, 2, 2**31 - 1, [2]),
    "negative_length": ("paged", LENGTHS, 1, -7, [1]),
    "most_negative_length": ("paged", LENGTHS, 0, -(2**31), [0]),
    "int64_length": ("paged", LENGTHS, 1, FAR + 5, [1]),
    "range_just_past_the_pool": ("ragged", INDPTR, 3, 712, [2]),
    "negative_start": ("ragged", INDPTR, 0, -9, [0]),
    "falling_indptr": ("ragged", INDPTR, 3, 639, [2]),
    "wild_indptr": ("ragged", INDPTR, 1, 2**31 - 1, [0, 1]),
    "int64_indptr": ("ragged", INDPTR, 3, FAR + 710, [2]),
    "length_past_the_range": ("ragged", LENGTHS, 1, 601, [1]),
    "negative_ragged_length": ("ragged", LENGTHS, 1, -3, [1]),
    "listed_page_past_the_pool": ("page_list", INDICES, 30, 48, [1]),
    "negative_listed_page": ("page_list", INDICES, 45, -1, [2]),
    "range_past_the_list": ("page_list", INDPTR, 3, 47, [2]),
    "falling_list_indptr": ("page_list", INDPTR, 3, 39, [2]),
    "negative_list_start": ("page_list", INDPTR, 0, -2, [0]),
    "last_page_overfull": ("page_list", LENGTHS, 1, 17, [1]),
    "negative_last_page": ("page_list", LENGTHS, 1, -4, [1]),
    "int64_last_page": ("page_list", LENGTHS, 1, FAR + 8, [1]),
    "slot_just_past_the_pool": ("sparse", INDICES, (1, 0, 300), 48 * 16, [1]),
    "slot_below_the_hole": ("sparse", INDICES, (1, 0, 599), -2, [1]),
    "int64_slot": ("sparse", INDICES, (1, 0, 0), FAR + 20, [1]),
    "int64_slot_like_a_hole": ("sparse", INDICES, (1, 0, 0), FAR - 1, [1]),
    "length_past_the_list": ("sparse", LENGTHS, 1, 601, [1]),
    "negative_sparse_length": ("sparse", LENGTHS, 1, -1, [1]),
}


def spoiled(case, format, heads):
    layout, which, place, value, _ = CASES[case]
    dtype = torch.int64 if "int64" in case else torch.int32
    problem = make_problem(format, [40, 600, 70], layout=layout, page_size=16, heads=heads, index_dtype=dtype)
    indptr, indices, lengths = problem.layout.tensors
    if which == LENGTHS and layout == "ragged":
        problem.layout = mla.Ragged(indptr, indptr.diff())
    elif which == LENGTHS and lengths is None:
        problem.layout = mla.Sparse(indices, ints([600] * 3))
    problem.layout.tensors[which][place] = value
    # With no NaN in the cache, a read of the wrong slot cannot pass for the right answer.
    clean = mla.dequantize(problem.cache, dtype=torch.float32, backend="cpu").nan_to_num(1)
    return replace(problem, cache=mla.quantize(clean, format, backend="cpu"))


def decode_between_guards(target, problem):
    """`(out, lse)` on the host. Asserts that the rows on either side of `out` are untouched."""
    buffer = target.put(torch.full((len(problem.q) + 8, *problem.q.shape[1:-1], 512), UNWRITTEN).bfloat16())
    _, lse = target.put(problem).decode(out=buffer[4:-4], return_lse=True, backend=target.backend)
    after = buffer.cpu()
    assert (after[:4] == UNWRITTEN).all() and (after[-4:] == UNWRITTEN).all()
    return after[4:-4], lse.cpu()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("format", "heads"), [("bf16", 16), ("mxfp4", 16), ("fp8", 128)])
def test_a_bad_value_gives_nan_in_its_request_alone(target, case, format, heads):
    problem, bad = spoiled(case, format, heads), CASES[case][-1]
    out, lse = decode_between_guards(target, problem)
    assert out[bad].isnan().all() and lse[bad].isnan().all()
    assert_solves(problem, out, lse, but=bad)


@pytest.mark.parametrize("case", CASES)
def test_validate_names_the_request_and_the_value(target, case):
    problem, (*_, value, bad) = target.put(spoiled(case, "bf16", 16)), CASES[case]
    with pytest.raises(ValueError, match=rf"Request {bad[0]}: .* {value}\b"):
        mla.validate(problem.q, problem.cache, problem.layout, backend=target.backend)


def test_a_bad_value_leaves_nothing_behind_for_the_next_call(target):
    out, _ = target.decode(spoiled("page_just_past_the_pool", "bf16", 16), fill=0)
    assert out[1].isnan().all()
    target.check(make_problem("bf16", [40, 600, 70], layout="paged", page_size=16))


def test_a_bad_slot_in_one_sparse_list_spares_the_requests_other_queries(target):
    problem = make_problem("bf16", [40, 90], layout="sparse", q_len=2)
    problem.layout.tensors[INDICES][1, 0, 7] = 10**6
    out, lse = decode_between_guards(target, problem)
    assert out[1, 0].isnan().all()
    assert_solves(problem, out, lse, but={2})


@pytest.mark.parametrize(("page_size", "heads"), [(64, 16), (1, 16), (64, 64)])
@pytest.mark.emulated(None)
def test_a_bad_page_spoils_the_queries_that_the_causal_mask_hides_it_from(target, page_size, heads):
    problem = make_problem("bf16", [65, 9], layout="paged", page_size=page_size, heads=heads, q_len=2)
    problem.layout.tensors[INDICES][0, 64 // page_size] = 10**6
    out, lse = decode_between_guards(target, problem)
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_solves(problem, out, lse, but={0})


def test_a_bad_page_spoils_every_query_of_a_packed_request(target):
    problem = make_problem("bf16", [40, 90, 9], layout="paged", q_len=[1, 5, 2])
    problem.layout.tensors[INDICES][1, 0] = 10**6
    out, lse = decode_between_guards(target, problem)
    assert out[1:6].isnan().all()
    assert_solves(problem, out, lse, but={1})


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    ("q_indptr", "value", "bad"),
    [
        ([0, 2, 4, 7], 7, [2]),
        ([0, 2, 4, 3], 3, [2]),
        ([-1, 2, 4, 6], -1, [0]),
        ([0, 2**31 - 1, 4, 6], 2**31 - 1, [0, 1]),
        ([0, 2, 4, FAR + 6], FAR + 6, [2]),
    ],
    ids=["past_the_end", "falling", "negative", "wild", "int64"],
)
def test_a_bad_q_indptr_leaves_its_rows_unwritten_and_validate_names_it(target, heads, q_indptr, value, bad):
    problem = make_problem("bf16", [40, 600, 70], heads=heads, q_len=[2, 2, 2])
    broken = replace(problem, q_indptr=ints(q_indptr, torch.int64 if value > FAR else torch.int32))
    out, lse = decode_between_guards(target, broken)
    assert all((problem.split(out)[request] == UNWRITTEN).all() for request in bad)
    assert_solves(problem, out, lse, but=bad)

    placed = target.put(broken)
    with pytest.raises(ValueError, match=rf"Request {bad[0]}: q_indptr .* {value}\b"):
        mla.validate(placed.q, placed.cache, placed.layout, q_indptr=placed.q_indptr, backend=target.backend)


@every_layout
def test_validate_accepts_garbage_that_decode_does_not_use(target, layout):
    problem = target.put(make_problem("mxfp4", [13, 0, 70], layout=layout, page_size=4))
    options = {"softmax_scale": 0.1, "return_lse": True, "backend": target.backend}
    assert mla.validate(problem.q, problem.cache, problem.layout, **options) is None


@pytest.mark.parametrize("value", [0.0, -1.0, 1e-45, torch.inf, torch.nan])
def test_validate_names_a_scale_that_ruins_every_result(target, value):
    problem = target.put(make_problem("fp8", [9]))
    arguments, bad = (problem.cache, problem.layout), target.put(torch.tensor(value))
    with pytest.raises(ValueError, match="q_scale is"):
        mla.validate(problem.q.to(torch.float8_e4m3fn), *arguments, q_scale=bad, backend=target.backend)
    problem.cache.scales.copy_(bad)
    with pytest.raises(ValueError, match="cache's scale is"):
        mla.validate(problem.q, *arguments, backend=target.backend)


@pytest.mark.parametrize(
    ("format", "value"), [("mxfp4", torch.nan), *(("fp8_block", x) for x in (torch.nan, torch.inf, -2.0))]
)
@every_layout
def test_validate_names_a_visible_token_with_a_bad_scale(target, format, value, layout):
    problem = make_problem(format, [9, 70], layout=layout)
    slot = int(problem.slots[1][66])
    if format == "mxfp4":
        problem.cache.scales.view(-1, 18)[slot, 17] = 0xFF
    else:
        token_bytes(problem.cache, slot)[524:528] = torch.tensor([value]).view(torch.uint8)
    placed = target.put(problem)
    with pytest.raises(ValueError, match=f"Request 1: slot {slot} has a scale of {value:g};"):
        mla.validate(placed.q, placed.cache, placed.layout, backend=target.backend)


def test_validate_refuses_just_the_mxfp4_scales_that_are_too_large_for_the_back_end(target):
    problem = make_problem("mxfp4", [9])
    for byte in 176, 177:
        problem.cache.scales[3, 5] = byte
        placed, served = target.put(problem), not target.decode(problem)[0].isnan().any()
        with nullcontext() if served else pytest.raises(ValueError, match="slot 3 has a scale"):
            mla.validate(placed.q, placed.cache, placed.layout, backend=target.backend)


def test_a_length_past_the_limit_gives_nan_at_once(target):
    problem = make_problem("bf16", [64, 64], layout="paged")
    table = problem.layout.tensors[INDICES][:, :1].expand(2, 2**24 + 1)
    problem.layout = mla.Paged(table, ints([64, 2**30 + 1]))
    out, _ = target.decode(problem, fill=0)
    assert out[1].isnan().all()
    assert_close(out[:1], next(problem.expected())[0])
    with pytest.raises(ValueError, match=f"Request 1: .*{2**30 + 1}; expected 0 to {2**30}"):
        mla.validate(problem.q, problem.cache, problem.layout)


def test_the_reference_refuses_a_bad_value():
    problem = spoiled("negative_page", "bf16", 16)
    with pytest.raises(ValueError, match="Request 1: page -1"):
        reference.decode(problem.q, problem.cache, problem.layout, softmax_scale=1.0)
