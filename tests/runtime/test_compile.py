"""torch.compile, and the operators behind it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import (
    assert_same_bits,
    assert_solves,
    every_format,
    every_layout,
    ints,
    pair,
    rope_apart,
    some_requests,
    spread,
    with_tensors,
)

import mixed_mla as mla
from mixed_mla.testing import make_problem

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def step_of(target, problem, **options):
    """decode as a function of q, with a cache and a layout made outside it."""
    placed = target.put(problem)
    options |= {
        "softmax_scale": problem.softmax_scale,
        "q_indptr": placed.q_indptr,
        "backend": target.backend,
    }
    return lambda q, **more: mla.decode(q, placed.cache, placed.layout, **options, **more)


@every_format
def test_decode_compiles_as_one_graph(target, format):
    problem = make_problem(format, [70, 0], layout="paged")
    assert_solves(problem, *compiled(step_of(target, problem, return_lse=True))(target.put(problem.q)))


@every_layout
def test_a_cache_and_a_layout_may_be_built_inside_the_graph(target, layout):
    problem = make_problem("mxfp4", [70, 9], layout=layout, q_len=2)
    kind, scale, backend = type(problem.layout), problem.softmax_scale, target.backend

    @compiled
    def step(q, data, scales, *tensors):
        cache = mla.KVCache(data, "mxfp4", scales=scales)
        return mla.decode(q, cache, kind(*tensors), softmax_scale=scale, backend=backend)

    tensors = [tensor for tensor in problem.layout.tensors if tensor is not None]
    assert_solves(problem, step(*target.put((problem.q, problem.cache.data, problem.cache.scales, *tensors))))


def test_a_packed_fp8_pair_over_a_cache_with_its_rotary_part_apart(target):
    problem = make_problem("fp8", [70, 9], q_len=[3, 1])
    q = problem.q.to(torch.float8_e4m3fn)
    step = step_of(target, replace(problem, cache=rope_apart(problem.cache)), batch_invariant=True)
    out = compiled(step)(target.put(pair(q)), q_scale=target.put(torch.tensor(0.5)))
    assert_solves(replace(problem, q=q.double() * 0.5), out)


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_strided_out_is_written_from_a_graph(target, return_lse):
    problem = make_problem("bf16", [70, 9])
    out = target.put(spread(torch.zeros(2, 16, 512, dtype=torch.bfloat16)))
    result = compiled(step_of(target, problem, return_lse=return_lse))(target.put(problem.q), out=out)
    assert_solves(problem, out)
    assert_solves(problem, *(result if return_lse else [result]))


def test_one_graph_serves_every_batch_size(target):
    from torch._dynamo.testing import CompileCounterWithBackend

    problem, counter = (
        make_problem("fp8", [70, 9, 0, 33, 5, 1, 8], layout="paged"),
        CompileCounterWithBackend("aot_eager"),
    )
    backend = target.backend

    def step(q, cache, layout, scale):
        return mla.decode(q, cache, layout, softmax_scale=scale, backend=backend)

    step = compiled(step, counter, dynamic=True)
    for batch in 7, 2, 5:
        part = some_requests(problem, 0, batch)
        _, table, lengths = part.layout.tensors
        placed = target.put((part.q.clone(), part.cache, mla.Paged(table.clone(), lengths.clone())))
        assert_solves(part, step(*placed, part.softmax_scale))
        if batch == 7:
            first = counter.frame_count
    assert counter.frame_count == first


def whole_step(cache, layout, q, kv, slots, backend):
    mla.append(cache, kv, slots, backend=backend)
    out, lse = mla.decode(q, cache, layout, softmax_scale=0.05, return_lse=True, backend=backend)
    merged = mla.merge(out.unsqueeze(0), lse.unsqueeze(0), backend=backend)
    return *merged, mla.dequantize(cache, slots, backend=backend)


def assert_step_compiles(target, problem, compiler):
    newest = torch.stack([own[-1] for own in problem.slots])
    arguments = problem.cache, problem.layout, problem.q, torch.randn(2, 576), newest, target.backend
    eager, traced = target.put(arguments), target.put(arguments)
    for got, want in zip(compiled(whole_step, compiler)(*traced), whole_step(*eager), strict=True):
        assert_same_bits(got, want)
    for got, want in zip(traced[0].tensors, eager[0].tensors, strict=True):
        if want is not None:
            assert_same_bits(got.view(torch.uint8), want.view(torch.uint8))


@every_format
def test_append_decode_merge_and_dequantize_keep_their_order_in_a_graph(target, format):
    assert_step_compiles(target, make_problem(format, [70, 9], layout="paged"), "aot_eager")


def test_a_step_compiles_over_float4_data_and_e8m0_scales(target):
    problem = make_problem("mxfp4", [70, 9], layout="paged")
    data, scales = (
        problem.cache.data.view(torch.float4_e2m1fn_x2),
        problem.cache.scales.view(torch.float8_e8m0fnu),
    )
    assert_step_compiles(
        target, replace(problem, cache=with_tensors(problem.cache, data=data, scales=scales)), "aot_eager"
    )


@pytest.fixture
def inductor():
    from torch._inductor import config

    with config.patch(compile_threads=1):  # no pool of compiler processes
        yield "inductor"


def test_a_step_compiles_with_inductor(target, inductor):
    assert_step_compiles(target, make_problem("fp8", [70, 9], layout="paged"), inductor)


def test_inductor_writes_out_from_a_cache_with_e8m0_scales(target, inductor):
    problem = make_problem("mxfp4", [70, 9], layout="paged")
    problem.cache = with_tensors(problem.cache, scales=problem.cache.scales.view(torch.float8_e8m0fnu))
    q, out = target.put((problem.q, torch.zeros(2, 16, 512, dtype=torch.bfloat16)))
    compiled(step_of(target, problem), inductor)(q, out=out)
    assert_solves(problem, out)


@pytest.mark.parametrize(("format", "scale"), [("fp8", None), ("fp8", 0.02), ("mxfp4", None)])
def test_a_cache_quantized_in_a_graph_is_usable_outside_it(target, format, scale):
    kv, backend = target.put(torch.randn(3, 4, 576)), target.backend
    cache = compiled(lambda kv: mla.quantize(kv, format, scale=scale, backend=backend))(kv)
    want = mla.quantize(kv, format, scale=scale, backend=backend)
    assert_same_bits(mla.dequantize(cache, backend=backend), mla.dequantize(want, backend=backend))


def test_merge_takes_sequences_in_a_graph(target):
    outs, lses = target.put((list(torch.randn(2, 4, 512)), list(torch.randn(2, 4))))
    outs, lses, backend = [x.clone() for x in outs], [x.clone() for x in lses], target.backend
    got = compiled(lambda outs, lses: mla.merge(outs, lses, backend=backend))(outs, lses)
    assert_same_bits(got[0], mla.merge(outs, lses, backend=backend)[0])


def test_a_wrong_argument_is_named_when_the_graph_runs(target):
    step = compiled(step_of(target, make_problem("bf16", [70, 9])))
    with pytest.raises(ValueError, match="q has a batch of 3"):
        step(target.put(torch.zeros(3, 16, 576, dtype=torch.bfloat16)))


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
@pytest.mark.parametrize(
    "name", ["decode", "decode_into", "append", "append_and_decode", "dequantize", "merge"]
)
def test_each_operator_passes_opcheck(target, name, format):
    # opcheck compares inputs before and after, so they hold no NaN.
    cache, backend = mla.quantize(torch.randn(4, 8, 576), format, backend="cpu"), target.backend
    q, slots = torch.randn(2, 16, 576).bfloat16(), ints([5, -1, 30])
    tensors, layout = (format, None, *cache.tensors), ("paged", None, ints([[1, 3], [0, 2]]), ints([11, 16]))
    call = (q, None, None, None, *tensors, *layout, 0.05, True, False, backend, format == "bf16")
    sinks, extra = (torch.randn(16), (*tensors, *layout)) if format == "bf16" else (None, [None] * 9)
    call += (sinks, None, *extra, False)
    arguments = {
        "decode": call,
        "decode_into": (torch.zeros(2, 16, 512, dtype=torch.bfloat16), *call),
        "append": (*tensors, torch.randn(3, 576), None, slots, backend),
        "append_and_decode": (None, torch.randn(3, 576), None, slots, *call[:-10], *[None] * 9, False),
        "dequantize": (*tensors, slots if format == "bf16" else None, torch.float32, backend),
        "merge": (torch.randn(2, 3, 512), torch.randn(2, 3), backend),
    }[name]
    results = torch.library.opcheck(getattr(torch.ops.mixed_mla, name).default, target.put(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_inductors_own_graphs_take_decode(pooled_gpu):
    """That mode refuses a graph whose memory pool keeps anything but its results."""
    problem = make_problem("fp8", [900, 5], layout="paged")
    step = compiled(step_of(pooled_gpu, problem), "inductor", mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, then replays
        problem.q.normal_()
        assert_solves(problem, step(pooled_gpu.put(problem.q)))


def test_a_programs_first_call_may_be_in_a_graph():
    """In a process of its own: the compiler cannot trace what is worked out at first use, under a lock."""
    source = """
import torch, mixed_mla as mla
from mixed_mla.formats import FORMATS

def step(kv, format):
    cache, paged = mla.quantize(kv, format), mla.KVCache.empty(1, 4, format, scale=scale)
    mla.append(paged, kv, torch.arange(4))
    q = kv[None].to(FORMATS[format].queries[0])
    out, lse = mla.decode(q, cache, mla.Ragged(torch.tensor([0, 4])), softmax_scale=0.1, return_lse=True)
    return mla.merge([out, out], [lse, lse])[0], mla.dequantize(paged)

torch._dynamo.config.recompile_limit = len(FORMATS)
for format in FORMATS:
    kv = torch.randn(4, FORMATS[format].widths.total)
    scale = 0.02 if FORMATS[format].one_scale else None
    got = torch.compile(step, fullgraph=True, backend="eager")(kv, format)
    assert all(map(torch.equal, got, step(kv, format)))
"""
    subprocess.run([sys.executable, "-c", source], check=True)
