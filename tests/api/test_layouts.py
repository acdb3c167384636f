"""The forms of each layout, empty requests, and memory that must not be used."""

from dataclasses import replace

import pytest
import torch
from support import assert_solves, every_format, every_layout, ints, token_bytes

import mixed_mla as mla
from mixed_mla.testing import GARBAGE, make_problem

index_dtypes = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


@every_format
@every_layout
def test_an_empty_request_gives_zero_and_minus_infinity(target, format, layout):
    out, lse = target.check(make_problem(format, [5, 0], layout=layout))
    assert not out[1].any() and lse[1].isneginf().all()


@every_layout
@pytest.mark.parametrize("heads", [16, 128])
def test_a_batch_of_nothing_but_empty_requests(target, layout, heads):
    out, lse = target.decode(make_problem("fp8", [0, 0, 0], layout=layout, heads=heads))
    assert not out.any() and lse.isneginf().all()


@every_format
@every_layout
def test_a_batch_of_no_requests(target, format, layout):
    out, lse = target.decode(make_problem(format, [], layout=layout))
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


@pytest.mark.parametrize(("q_len", "shape"), [(0, (2, 0, 16)), ([0, 0], (0, 16))], ids=["uniform", "packed"])
def test_requests_with_no_queries(target, q_len, shape):
    out, lse = target.decode(make_problem("bf16", [5, 9], q_len=q_len))
    assert (out.shape, lse.shape) == ((*shape, 512), shape)


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_empty_requests_over_a_cache_of_no_pages(target, format):
    problem = replace(make_problem(format, [0, 0]), cache=mla.KVCache.empty(0, 16, format))
    nothing = torch.empty(2, 0, dtype=torch.int32)
    for layout in (
        mla.Ragged(ints([0, 0, 0])),
        mla.Paged(nothing, ints([0, 0])),
        mla.PageList(ints([0, 0, 0]), ints([])),
        mla.Sparse(nothing),
        mla.Sparse(ints([[-1], [-1]])),
    ):
        out, lse = target.decode(replace(problem, layout=layout))
        assert not out.any() and lse.isneginf().all(), layout


@every_format
@every_layout
@pytest.mark.parametrize("heads", [16, 128])
def test_nan_in_unused_slots_and_garbage_in_unused_entries_are_ignored(target, format, layout, heads):
    problem = make_problem(format, [13], layout=layout, page_size=4, heads=heads)
    values = mla.dequantize(problem.cache, backend="cpu").view(-1, 576)
    assert values.isnan().all(1).sum() == len(values) - 13 > 0
    target.check(problem)


@pytest.mark.parametrize("garbage", [-1, -(2**31), 0, 2**31 - 1])
def test_any_garbage_may_follow_a_requests_last_page(target, garbage):
    problem = make_problem("bf16", [13, 0, 200], layout="paged", page_size=4)
    table = problem.layout.tensors[1]
    table[table == GARBAGE] = garbage
    target.check(problem)


@every_format
@every_layout
def test_a_request_may_end_with_the_caches_last_slot(target, format, layout):
    cache = mla.quantize(torch.randn(3, 7, 576), format, backend="cpu")
    placed = {
        "ragged": mla.Ragged(ints([7, 21])),
        "paged": mla.Paged(ints([[1, 2]]), ints([14])),
        "page_list": mla.PageList(ints([0, 2]), ints([1, 2])),
        "sparse": mla.Sparse(ints([range(7, 21)])),
    }[layout]
    target.check(replace(make_problem(format, [14]), cache=cache, layout=placed, slots=[torch.arange(7, 21)]))


# Where each format can hold a NaN: the offset in a token's bytes, and the bytes.
NANS = [
    ("bf16", 200, [0xC0, 0x7F]),
    ("bf16", 1150, [0x81, 0xFF]),
    ("fp16", 200, [0x00, 0x7E]),
    ("fp16", 1150, [0x01, 0xFC]),
    ("fp8", 101, [0x7F]),
    ("fp8", 574, [0xFF]),
    ("fp8_fnuz", 101, [0x80]),
    ("fp8_fnuz", 574, [0x80]),
    ("fp8_block", 101, [0x7F]),
    ("fp8_block", 510, [0xFF]),
    ("fp8_block", 520, [0x00, 0x00, 0xC0, 0x7F]),
    ("fp8_block", 654, [0xC0, 0x7F]),
    ("mxfp4", 3, [0xFF]),  # in the scales
    ("mxfp4", 17, [0xFF]),
]


@pytest.mark.parametrize(("format", "offset", "code"), NANS, ids=[f"{f}-{at}" for f, at, _ in NANS])
@pytest.mark.parametrize(("layout", "heads"), [("ragged", 16), ("paged", 128), ("sparse", 16)])
def test_nan_in_a_visible_token_shows_in_its_request_alone(target, format, offset, code, layout, heads):
    problem = make_problem(format, [9, 600, 20, 3], layout=layout, heads=heads)
    for slot in problem.slots[1][333], problem.slots[3][0]:
        row = (
            problem.cache.scales.view(-1, 18)[slot] if format == "mxfp4" else token_bytes(problem.cache, slot)
        )
        row[offset : offset + len(code)] = ints(code, torch.uint8)
    out, lse = target.decode(problem, fill=0)
    assert out[[1, 3]].isnan().all() and lse[[1, 3]].isnan().all()
    assert_solves(problem, out, lse, but={1, 3})


@every_format
@pytest.mark.parametrize("layout", ["paged", "page_list"])
@pytest.mark.parametrize("page_size", [3, 48, 100, 1000])
def test_page_sizes_that_are_no_power_of_two(target, format, layout, page_size):
    target.check(make_problem(format, [301, 48], layout=layout, page_size=page_size))


@every_format
@index_dtypes
def test_ragged_lengths_leave_the_rest_of_each_range_unused(target, format, index_dtype):
    problem = make_problem(format, [100, 70, 30, 5], q_len=2, index_dtype=index_dtype)
    lengths = [65, 70, 0, 1]
    for own, length in zip(problem.slots, lengths, strict=True):
        mla.append(
            problem.cache, torch.full((len(own) - length, 576), torch.nan), own[length:], backend="cpu"
        )
    slots = [own[:length] for own, length in zip(problem.slots, lengths, strict=True)]
    layout = mla.Ragged(problem.layout.tensors[0], ints(lengths, index_dtype))
    target.check(replace(problem, layout=layout, slots=slots))


@every_format
def test_ragged_ranges_run_across_the_pages_of_a_paged_cache(target, format):
    cache = mla.quantize(torch.randn(20, 12, 576), format, backend="cpu")
    slots = [torch.arange(5, 150), torch.arange(150, 240)]
    target.check(
        replace(
            make_problem(format, [1, 1]), cache=cache, layout=mla.Ragged(ints([5, 150, 240])), slots=slots
        )
    )


@every_format
@index_dtypes
@pytest.mark.parametrize("form", ["last_page_lengths", "lengths", "full"])
def test_each_form_of_page_list(target, format, index_dtype, form):
    lengths = [96, 0, 16] if form == "full" else [83, 0, 16]
    problem = make_problem(
        format, lengths, layout="page_list", page_size=16, q_len=2, index_dtype=index_dtype
    )
    indptr, pages, last = problem.layout.tensors
    keywords = {"last_page_lengths": last, "lengths": ints(lengths, index_dtype)}
    target.check(
        problem, layout=mla.PageList(indptr, pages, **({} if form == "full" else {form: keywords[form]}))
    )


def test_page_list_lengths_may_leave_whole_pages_unused(target):
    problem = make_problem("bf16", [90, 40], layout="page_list", page_size=16)
    indptr, pages, _ = problem.layout.tensors
    pages[2:6] = GARBAGE
    layout = mla.PageList(indptr, pages, lengths=ints([20, 40]))
    target.check(replace(problem, layout=layout, slots=[problem.slots[0][:20], problem.slots[1]]))


@pytest.mark.parametrize("last", [0, 16, -5, 999])
def test_the_last_page_length_of_a_request_with_no_pages_is_ignored(target, last):
    problem = make_problem("bf16", [20, 0], layout="page_list", page_size=16)
    problem.layout.tensors[2][1] = last
    target.check(problem)


@every_layout
def test_index_tensors_of_one_call_may_differ_in_dtype(target, layout):
    problem = make_problem("bf16", [70, 9], layout=layout, q_len=None if layout == "sparse" else [2, 1])
    for position, tensor in enumerate(problem.layout.tensors):
        if tensor is not None:
            tensors = list(problem.layout.tensors)
            tensors[position] = tensor.long()
            target.check(problem, layout=mla.layouts.Layout(problem.layout.kind, *tensors))


def test_a_flat_cache_has_pages_of_one_slot(target):
    problem = make_problem("fp8", [70, 9], layout="paged", page_size=1)
    target.check(problem, cache=mla.KVCache(problem.cache.data[:, 0], scales=problem.cache.scales))


@every_format
def test_requests_may_share_pages(target, format):
    problem = make_problem(format, [100, 100], layout="paged", page_size=16)
    layout = mla.Paged(problem.layout.tensors[1][:1].expand(2, -1), ints([100, 37]))
    target.check(replace(problem, layout=layout, slots=[problem.slots[0], problem.slots[0][:37]]))


def sparse_problem(format, indices, lengths=None, *, paged=False, q_len=None, heads=16):
    """`indices` picks from the slots 1 to 299. All that no query sees is NaN."""
    lists = indices.flatten(0, -2)
    cuts = (
        [None] * len(lists)
        if lengths is None
        else lengths.view(len(indices), -1).expand(-1, q_len or 1).flatten()
    )
    slots = [own[:cut][own[:cut] >= 0].long() for own, cut in zip(lists, cuts, strict=True)]
    latents = torch.full((300, 576), torch.nan)
    latents[torch.cat(slots)] = torch.randn(300, 576)[torch.cat(slots)]
    cache = mla.quantize(latents.view(25, 12, 576) if paged else latents, format, backend="cpu")
    problem = make_problem(format, [1] * len(indices), q_len=q_len, heads=heads)
    return replace(problem, cache=cache, layout=mla.Sparse(indices, lengths), slots=slots)


@every_format
@pytest.mark.parametrize("heads", [16, 128])
def test_sparse_holes_are_no_tokens(target, format, heads):
    indices = torch.randint(1, 300, (2, 2, 200), dtype=torch.int32)
    indices[0, 0, :64] = indices[0, 1] = indices[1, 0, :-1] = indices[1, 1, 1:] = -1
    out, lse = target.check(sparse_problem(format, indices, q_len=2, heads=heads))
    assert not out[0, 1].any() and lse[0, 1].isneginf().all()


def test_a_long_sparse_list_may_begin_and_end_with_long_runs_of_holes(target):
    indices = torch.full((2, 3000), -1)
    indices[0, 1500:1510] = torch.arange(1, 11)
    target.check(sparse_problem("bf16", indices))


@every_format
@index_dtypes
@pytest.mark.parametrize("lengths", [[70, 0], [[100, 3, 0], [64, 65, 1]]], ids=["by_request", "by_query"])
def test_sparse_lengths_cut_each_list_short(target, format, index_dtype, lengths):
    indices, lengths = torch.randint(1, 300, (2, 3, 100), dtype=index_dtype), ints(lengths, index_dtype)
    indices[..., 1] = -1
    indices.masked_fill_(torch.arange(100) >= lengths.view(2, -1, 1), GARBAGE)
    target.check(sparse_problem(format, indices, lengths, q_len=3))


@every_format
@pytest.mark.parametrize("paged", [False, True], ids=["flat", "paged"])
@pytest.mark.parametrize("q_len", [None, 1])
def test_sparse_indices_of_two_axes(target, format, paged, q_len):
    indices = torch.randint(1, 300, (3, 90), dtype=torch.int32)
    target.check(sparse_problem(format, indices, ints([90, 17, 0]), paged=paged, q_len=q_len))


def test_a_slot_that_a_sparse_list_repeats_counts_each_time(target):
    target.check(sparse_problem("bf16", ints([[5, 9, 5, 5]])))


def test_a_layout_shows_the_tensors_that_it_was_given():
    indptr, table, pages, lengths = ints([0, 1]), ints([[0]]), ints([0]), ints([1])
    for kind, given in (
        (mla.Ragged, {"indptr": indptr, "lengths": None}),
        (mla.Paged, {"table": table, "lengths": lengths}),
        (mla.PageList, {"indptr": indptr, "pages": pages, "last_page_lengths": lengths, "lengths": None}),
        (mla.PageList, {"indptr": indptr, "pages": pages, "last_page_lengths": None, "lengths": lengths}),
        (mla.Sparse, {"indices": table, "lengths": lengths}),
    ):
        assert all(getattr(kind(**given), name) is tensor for name, tensor in given.items())


@every_layout
def test_a_layouts_values_are_read_at_each_call(target, layout):
    first, second = (make_problem("bf16", n, layout=layout, page_size=8) for n in ([96, 8], [8, 96]))
    placed = target.put(first)
    assert_solves(first, placed.decode(backend=target.backend))
    placed.cache.data.copy_(second.cache.data)
    for mine, new in zip(placed.layout.tensors, second.layout.tensors, strict=True):
        if new is not None:
            mine.copy_(new)
    assert_solves(replace(second, q=first.q), placed.decode(backend=target.backend))
