"""Tensors as engines hold them: strided views of larger allocations."""

from dataclasses import replace

import pytest
import torch
from support import (
    UNWRITTEN,
    assert_solves,
    dense_layouts,
    every_format,
    every_layout,
    pair,
    rope_apart,
    spread,
    with_tensors,
)

import mixed_mla as mla
from mixed_mla.layouts import Layout
from mixed_mla.testing import GARBAGE, make_problem

LENGTHS = [150, 7]
both_shapes = pytest.mark.parametrize("heads", [16, 128])
every_q_form = pytest.mark.parametrize("q_len", [None, 3, [2, 3]], ids=["single", "uniform", "packed"])


def test_a_cache_wraps_its_tensors_without_a_copy():
    data, rope, scales = (torch.zeros(4, width, dtype=torch.uint8) for width in (256, 32, 18))
    cache = mla.KVCache(data, "mxfp4", scales=scales, rope=rope)
    assert cache.data is data and cache.scales is scales and cache.rope is rope


@every_format
@every_layout
def test_a_cache_with_gaps_between_slots_and_between_pages(target, format, layout):
    problem = make_problem(format, LENGTHS, layout=layout, page_size=16)
    target.check(problem, cache=with_tensors(problem.cache, data=spread(problem.cache.data)))


@every_format
@pytest.mark.parametrize("layout", ["paged", "page_list", "sparse"])
@pytest.mark.parametrize("page_size", [4, 64])
def test_a_cache_that_is_one_layer_of_a_byte_pool(target, format, layout, page_size):
    """Each page of the pool holds three layers, and a layer's MXFP4 scales follow its tokens."""
    problem = make_problem(format, LENGTHS, layout=layout, page_size=page_size)
    data, scales = problem.cache.data, problem.cache.scales
    size = data[0].nbytes
    layer = torch.full((len(data), 3, size + page_size * 40), 0xFF, dtype=torch.uint8)[:, 1]
    data = layer[:, :size].unflatten(1, (page_size, -1)).view(data.dtype).copy_(data)
    if format.startswith("mxfp4"):
        scales = layer[:, size : size + scales[0].nbytes].unflatten(1, (page_size, -1)).copy_(scales)
    target.check(problem, cache=mla.KVCache(data, format, scales=scales))


@every_format
def test_a_cache_whose_pages_are_interleaved_in_memory(target, format):
    problem = make_problem(format, LENGTHS, layout="paged", page_size=16)
    data = problem.cache.data.transpose(0, 1).contiguous().transpose(0, 1)
    target.check(problem, cache=with_tensors(problem.cache, data=data))


@every_layout
@both_shapes
@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8", "fp8_fnuz", "mxfp4"])
def test_the_rotary_part_may_live_apart(target, format, layout, heads):
    problem = make_problem(format, LENGTHS, layout=layout, heads=heads)
    target.check(problem, cache=rope_apart(problem.cache))


def padded(scales, rows, columns):
    return torch.nn.functional.pad(scales, (0, columns, 0, rows), value=0xFF)


SCALES = {
    "padded_columns": lambda scales: padded(scales, 0, 6),
    "padded_flat": lambda scales: padded(scales.view(-1, 18), 5, 14),
    "flat": lambda scales: scales.view(-1, 18),
    "odd_stride": lambda scales: spread(scales, gap=1, start=0),
    "odd_start": lambda scales: spread(scales, gap=0, start=1),
    "odd_both_flat": lambda scales: spread(scales.view(-1, 18), gap=3, start=7),
}


@every_layout
@both_shapes
@pytest.mark.parametrize("form", SCALES)
def test_mxfp4_scales_have_any_stride_and_address(target, layout, heads, form):
    problem = make_problem("mxfp4", LENGTHS, layout=layout, heads=heads)
    target.check(problem, cache=with_tensors(problem.cache, scales=SCALES[form](problem.cache.scales)))


@pytest.mark.parametrize("start", [0, 1, 2, 3, 15])
def test_mxfp4_scales_are_read_up_to_the_very_end_of_their_allocation(target, start):
    problem = make_problem("mxfp4", [67])
    scales = spread(problem.cache.scales[:67], gap=0, start=start)
    target.check(problem, cache=mla.KVCache(problem.cache.data[:67].clone(), "mxfp4", scales=scales))


@pytest.mark.parametrize(
    ("format", "dtype", "named"),
    [
        ("mxfp4", torch.float4_e2m1fn_x2, None),
        ("mxfp4", torch.int8, "mxfp4"),
        ("fp8", torch.uint8, "fp8"),
        ("fp8_fnuz", torch.uint8, "fp8_fnuz"),
        ("fp8_fnuz", torch.float8_e4m3fnuz, "fp8"),
        ("fp8_block", torch.float8_e4m3fn, "fp8_block"),
    ],
    ids=str,
)
def test_data_and_scales_may_have_any_dtype_that_their_format_comes_in(target, format, dtype, named):
    problem = make_problem(format, LENGTHS, layout="paged")
    scales = problem.cache.scales.view(torch.float8_e8m0fnu) if format == "mxfp4" else problem.cache.scales
    cache = mla.KVCache(problem.cache.data.view(dtype), named, scales=scales)
    assert cache.format == format
    target.check(problem, cache=cache)


@pytest.mark.parametrize("index", [1, slice(1, 2)], ids=["scalar", "one"])
def test_the_fp8_scale_may_be_one_of_many_layers(target, index):
    problem = make_problem("fp8", LENGTHS)
    scales = torch.tensor([torch.nan, problem.cache.scales.item(), torch.nan])[index]
    target.check(problem, cache=with_tensors(problem.cache, scales=scales))


def every_other(tensor):
    return torch.stack([torch.full_like(tensor, GARBAGE), tensor], -1)[..., 1]


def axes_reversed(tensor):
    axes = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


@every_layout
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize(
    "view", [every_other, axes_reversed, lambda x: spread(x, 8, 8)], ids=["2", "T", "gaps"]
)
def test_index_tensors_have_any_strides(target, layout, index_dtype, view):
    q_len = 2 if layout == "sparse" else [2, 1]
    problem = make_problem("bf16", LENGTHS, layout=layout, page_size=8, q_len=q_len, index_dtype=index_dtype)
    indptr, indices, lengths = problem.layout.tensors
    if lengths is None:
        lengths = indptr.diff() if layout == "ragged" else indices.new_full((2, 2), max(LENGTHS))
    *tensors, q_indptr = (x if x is None else view(x) for x in (indptr, indices, lengths, problem.q_indptr))
    target.check(problem, layout=Layout(problem.layout.kind, *tensors), q_indptr=q_indptr)


def heads_first(tensor):
    return tensor.transpose(0, -2).contiguous().transpose(0, -2)


QUERIES = {
    "transposed": heads_first,
    "gaps": spread,
    "pair": pair,
    "pair_of_slices": lambda q: (q[..., :512], q[..., 512:]),
    "pair_of_views": lambda q: [heads_first(q[..., :512]), spread(q[..., 512:])],
}


@every_q_form
@both_shapes
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("form", QUERIES)
def test_q_may_be_a_view_or_a_pair(target, q_len, heads, format, form):
    problem = make_problem(format, [70, 7], heads=heads, q_len=q_len)
    target.check(problem, q=QUERIES[form](problem.q))


def test_q_may_repeat_one_row(target):
    problem = make_problem("bf16", LENGTHS, q_len=2)
    target.check(replace(problem, q=problem.q[0, 0, 0].expand_as(problem.q)))


@every_q_form
@dense_layouts
@pytest.mark.parametrize("heads", [5, 16, 100])
def test_a_strided_out_is_filled_and_nothing_round_it(target, q_len, layout, heads):
    problem = make_problem("bf16", [600, 0], layout=layout, heads=heads, q_len=q_len)
    shape = [size + 2 for size in problem.q.shape[:-1]]
    buffer = target.put(heads_first(torch.full((*shape, 528), UNWRITTEN, dtype=torch.bfloat16)))
    inside = (*[slice(1, -1)] * len(shape), slice(8, -8))
    out = buffer[inside]
    assert target.put(problem).decode(out=out, backend=target.backend) is out
    after = buffer.cpu()
    assert_solves(problem, after[inside])
    after[inside] = UNWRITTEN
    assert (after == UNWRITTEN).all()


@every_format
def test_decode_changes_none_of_its_inputs(target, format):
    problem = make_problem(format, LENGTHS, layout="page_list", q_len=[2, 1])
    placed = target.put(problem)
    placed.decode(backend=target.backend)
    tensors = [(p.q, p.q_indptr, *p.cache.tensors, *p.layout.tensors) for p in (problem, placed)]
    for before, after in zip(*tensors, strict=True):
        assert before is None or torch.equal(before.view(torch.uint8), after.cpu().view(torch.uint8))


@pytest.mark.parametrize("inside", ["q", "cache"])
@pytest.mark.emulated(None)
def test_out_may_overlap_what_is_read(target, inside):
    problem = make_problem("bf16", [70, 300, 9])
    placed = target.put(problem)
    memory = placed.q if inside == "q" else placed.cache.data
    out = memory.view(-1)[-3 * 16 * 512 :].view(3, 16, 512)
    assert placed.decode(out=out, backend=target.backend) is out
    assert_solves(problem, out)
