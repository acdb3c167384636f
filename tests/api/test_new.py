"""`decode(new=)`: the same bits as `append` and then `decode`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import (
    HOST,
    UNWRITTEN,
    assert_same_bits,
    assert_solves,
    every_format,
    every_layout,
    ints,
    pair,
    rope_apart,
    some_requests,
    storage_of,
)

import mixed_mla as mla
from mixed_mla import distributed
from mixed_mla.testing import make_problem


def tokens_for(problem):
    """A token for the last slot of each request, and one that is padding."""
    slots = torch.tensor([*{int(own.max()) for own in problem.slots if len(own)}, -1])
    return torch.randn(len(slots), problem.cache._pool.widths.total).bfloat16(), slots


def bytes_of(cache):
    return torch.cat([storage_of(tensor).cpu() for tensor in cache.tensors if tensor is not None])


def assert_like_two_calls(target, problem, new, change=lambda _: {}, **options):
    """`change` may alter a problem that is on the device, and gives further keywords."""
    (one, two), (kv, slots) = target.put([problem, problem]), target.put(new)
    options |= {"return_lse": True, "backend": target.backend}
    got = one.decode(new=(kv, slots), **change(one), **options)
    more = change(two)
    mla.append(two.cache, kv, slots, backend=target.backend)
    for own, want in zip(got, two.decode(**more, **options), strict=True):
        assert_same_bits(own, want)
    assert_same_bits(bytes_of(one.cache), bytes_of(two.cache))
    assert not torch.equal(bytes_of(one.cache), bytes_of(problem.cache))
    return got


@pytest.mark.emulated(1)
@every_format
@every_layout
def test_new_tokens_are_appended_and_then_attended_to(target, format, layout):
    problem = make_problem(format, [9, 0, 3], layout=layout)
    results = assert_like_two_calls(target, problem, new := tokens_for(problem))
    mla.append(problem.cache, *new)
    assert_solves(problem, *results)


@pytest.mark.emulated(1)
def test_new_tokens_may_be_a_pair_with_several_axes(target):
    problem = make_problem("fp8", [9, 3], layout="paged", q_len=2)
    problem.cache = rope_apart(problem.cache)
    slots = torch.stack([own[-2:] for own in problem.slots]).int()
    assert_like_two_calls(target, problem, [pair(torch.randn(2, 2, 576)), slots])


@pytest.mark.emulated(0)
@pytest.mark.parametrize("layout", ["paged", "sparse"])
def test_new_tokens_go_to_the_first_of_two_caches(target, layout):
    problem = make_problem("fp8", [9, 3], layout=layout)
    problem.extra = make_problem("fp8", [5, 7], layout=layout, seed=1)
    results = assert_like_two_calls(target, problem, new := tokens_for(problem))
    mla.append(problem.cache, *new)
    assert_solves(problem, *results)


def q_in_the_cache(problem):
    problem.q = problem.cache.data[None, -5:-1]
    return {}


def out_in_the_cache(problem):
    return {"out": problem.cache.data[None, -5:-1, :512]}


def extra_in_the_cache(problem):
    return {"extra": (problem.cache, problem.layout)}


@pytest.mark.emulated(0)
@pytest.mark.parametrize("change", [q_in_the_cache, out_in_the_cache, extra_in_the_cache])
def test_an_argument_may_lie_in_the_slots_that_are_written(target, change):
    problem = make_problem("bf16", [9], heads=4)
    assert_like_two_calls(target, problem, tokens_for(problem), change)


@pytest.mark.emulated(0)
def test_a_call_with_no_queries_still_appends(target):
    problem = make_problem("bf16", [9], layout="paged")
    out, _ = assert_like_two_calls(target, some_requests(problem, 0, 0), tokens_for(problem))
    assert out.shape == (0, 16, 512)


@pytest.mark.emulated(0)
def test_a_call_with_no_new_tokens_still_attends(target):
    problem = make_problem("bf16", [9])
    assert_solves(problem, *target.decode(problem, new=(torch.zeros(0, 576), ints([]))))


KV, SLOTS = torch.ones(2, 576), ints([0, 1])


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"new is a Tensor; expected a \(kv, slots\) pair", {"new": KV}),
        ("new is a tuple", {"new": (*pair(KV), SLOTS)}),
        ("new's slots is a NoneType", {"new": (KV, None)}),
        ("new's kv is a NoneType", {"new": (None, SLOTS)}),
        ("In new: kv has shape", {"new": pair(KV)}),
        ("In new: kv has dtype", {"new": (KV.double(), SLOTS)}),
        ("In new: slots has shape", {"new": (KV, SLOTS[:1])}),
        ("In new: slots holds 99", {"new": (KV, ints([0, 99]))}),
        ("q has a batch of 2", {"layout": mla.Ragged(ints([0, 1]))}),
        ("softmax_scale is nan", {"softmax_scale": torch.nan}),
        ("out has dtype", {"out": torch.zeros(2, 16, 512)}),
        ("extra", {"extra": (mla.KVCache(KV.bfloat16()), mla.Ragged(ints([0, 1])))}),
        ("backend", {"backend": "other"}),
    ],
)
def test_a_wrong_argument_of_either_call_is_named_before_anything_is_written(message, change):
    problem, out = make_problem("bf16", [9, 3]), torch.empty(2, 16, 512, dtype=torch.bfloat16)
    good = {"q": problem.q, "cache": problem.cache, "layout": problem.layout, "softmax_scale": 0.1}
    good |= {"new": (KV, SLOTS), "out": out}
    mla.decode(**good | {"new": (-KV, SLOTS)})  # its form is now known
    before = bytes_of(problem.cache)
    out.fill_(UNWRITTEN)
    for function in mla.decode, mla.validate:
        with pytest.raises((TypeError, ValueError), match=message):
            function(**good | change)
    assert_same_bits(bytes_of(problem.cache), before)
    assert (out == UNWRITTEN).all()


@pytest.mark.emulated(0)
def test_looking_at_a_call_appends_nothing(target):
    problem = make_problem("mxfp4", [9, 3], layout="paged")
    placed, new = target.put((problem, tokens_for(problem)))
    explained, _, _ = (
        function(placed.q, placed.cache, placed.layout, new=new, backend=target.backend)
        for function in (mla.explain, mla.validate, mla.warmup)
    )
    assert explained.startswith(f"{target.backend} runs: an append by {target.backend}; then ")
    assert_same_bits(bytes_of(placed.cache), bytes_of(problem.cache))


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_validate_judges_the_new_tokens_in_place_of_the_old(format):
    problem = make_problem(format, [9], layout="paged")
    problem.layout.lengths.add_(1)  # over a slot that holds NaN
    validate = partial(mla.validate, problem.q, problem.cache, problem.layout)
    slots = torch.tensor([problem.slots[0][-1] + 1, -1])
    validate(new=(pair(KV * torch.tensor([[1], [torch.nan]])), slots))
    for message, new in [
        (f"Request 0: slot {slots[0]} has a scale of nan", (KV, ints([-1, -1]))),
        (f"In new: slot {slots[0]} has a scale of nan", (KV * torch.nan, slots)),
        (f"In new: slots holds {slots[0]} more than once", (KV, slots[:1].expand(2))),
    ]:
        with pytest.raises(ValueError, match=message):
            validate(new=new)


def test_warmup_is_enough_for_a_graph_whose_tokens_change(pooled_gpu, kernels_loaded):
    problem, backend = make_problem("fp8", [67, 20], layout="paged"), pooled_gpu.backend
    placed, new = pooled_gpu.put((problem, (torch.zeros(2, 576), ints([-1, -1]))))
    mla.warmup(placed.q, placed.cache, placed.layout, new=new, backend=backend)
    warm, graph = kernels_loaded(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = placed.decode(new=new, backend=backend)
    assert kernels_loaded() == warm
    for lengths in [64, 17], [65, 18], [66, 19]:
        seen = [own[:length] for own, length in zip(problem.slots, lengths, strict=True)]
        kv, slots = torch.randn(2, 576), torch.stack([own[-1] for own in seen])
        mla.append(problem.cache, kv, slots)
        for tensor, values in (new[0], kv), (new[1], slots), (placed.layout.lengths, ints(lengths)):
            tensor.copy_(values)
        graph.replay()
        assert_solves(replace(problem, slots=seen), out)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("compiler", "format", "change"),
    [
        ("inductor", "mxfp4", lambda _: {}),
        ("aot_eager", "fp8", lambda problem: {"out": problem.q.new_zeros(1, 4, 512)}),
        ("aot_eager", "bf16", q_in_the_cache),
        ("aot_eager", "bf16", extra_in_the_cache),
    ],
    ids=["inductor", "out", "q in the cache", "extra in the cache"],
)
def test_a_graph_that_torch_compiled_appends_and_attends(target, compiler, format, change):
    from torch._inductor import config

    problem = make_problem(format, [9], heads=4)
    new = tokens_for(problem)
    want = assert_like_two_calls(target, problem, new, change)
    placed, (kv, slots) = target.put((problem, new))
    options = change(placed) | {"return_lse": True, "backend": target.backend}
    torch.compiler.reset()
    with config.patch(compile_threads=1):
        step = torch.compile(placed.decode, fullgraph=True, backend=compiler)
        got = step(new=(pair(kv), slots), **options)
    for own, wanted in zip((options.get("out", got[0]), *got), (want[0], *want), strict=True):
        assert_same_bits(own, wanted)
    mla.append(problem.cache, *new)
    assert_same_bits(bytes_of(placed.cache), bytes_of(problem.cache))


@pytest.mark.parametrize("q_len", [1, 2])
def test_a_shard_is_appended_to_before_context_parallel_attention(tmp_path, q_len):
    problem = make_problem("bf16", [9, 3], layout="paged", q_len=q_len)
    new, shard = tokens_for(problem), HOST.put(problem.cache)
    options = {"softmax_scale": problem.softmax_scale, "total_lengths": ints([9, 3]), "interleave": 1}
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        out = distributed.decode(problem.q, shard, problem.layout, new=new, **options)
    finally:
        dist.destroy_process_group()
    mla.append(problem.cache, *new)
    assert_solves(problem, out)
    assert_same_bits(bytes_of(shard), bytes_of(problem.cache))
