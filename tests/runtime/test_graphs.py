"""CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, assert_solves, every_format, every_layout, ints, values_of

import mixed_mla as mla
from mixed_mla.testing import make_problem


def capture(step, **options):
    """The graph of `step`, and the results that each replay fills."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        results = step()
    return graph, results


def replay(graph, *results):
    """Results start as NaN, so that those of an earlier replay cannot pass for new ones."""
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    return [result.cpu() for result in results]


@every_format
@every_layout
def test_a_replay_follows_new_lengths_and_tables(pooled_gpu, format, layout):
    problem = make_problem(format, [4097, 63], layout=layout)
    placed = pooled_gpu.put(problem)

    def point_at(values):
        for tensor, new in zip(placed.layout.tensors, values, strict=True):
            if tensor is not None:
                tensor.copy_(new)

    # Each request begins with a single token, the one in this slot or the next.
    indptr, indices, _ = problem.layout.tensors
    slot, ones = int(problem.slots[0].min()), ints([1, 1])
    if layout == "sparse":
        short = None, torch.full_like(indices, -1).index_fill_(2, torch.tensor([0]), slot), None
    else:
        pages = None if indices is None else torch.full_like(indices, slot // 64)
        short = None if indptr is None else ints([0, 1, 2]), pages, ones
    slots = [torch.tensor([slot]), torch.tensor([slot + (layout == "ragged")])]

    point_at(short)
    graph, results = capture(lambda: placed.decode(return_lse=True, backend=pooled_gpu.backend))
    point_at(problem.layout.tensors)
    assert_solves(problem, *replay(graph, *results))
    point_at(short)
    assert_solves(replace(problem, slots=slots), *replay(graph, *results))


@pytest.mark.parametrize("heads", [16, 128])
def test_a_replay_follows_a_new_q_indptr(pooled_gpu, heads):
    problem = make_problem("fp8", [700, 30, 90], heads=heads, q_len=[2, 2, 2])
    placed = pooled_gpu.put(problem)
    graph, results = capture(lambda: placed.decode(return_lse=True, backend=pooled_gpu.backend))
    for q_indptr in [0, 2, 4, 6], [0, 6, 6, 6], [0, 0, 1, 6]:
        placed.q_indptr.copy_(ints(q_indptr))
        assert_solves(replace(problem, q_indptr=ints(q_indptr)), *replay(graph, *results))


def test_several_layers_in_one_graph(pooled_gpu):
    shapes = [("bf16", 16), ("fp8", 16), ("mxfp4", 128), ("bf16", 16)]
    layers = [
        make_problem(f, [900, 0, 70], layout="paged", heads=h, seed=n) for n, (f, h) in enumerate(shapes)
    ]
    placed = pooled_gpu.put(layers)
    graph, outs = capture(lambda: [layer.decode(backend=pooled_gpu.backend) for layer in placed])
    for _ in range(3):
        for layer, out in zip(layers, replay(graph, *outs), strict=True):
            assert_solves(layer, out)


def test_a_graph_outlives_a_larger_call_and_freed_memory(pooled_gpu):
    small = make_problem("bf16", [900, 5])
    placed = pooled_gpu.put(small)
    graph, out = capture(lambda: placed.decode(backend=pooled_gpu.backend))
    pooled_gpu.check(make_problem("bf16", [1500, *[9] * 40], heads=128))
    torch.cuda.empty_cache()
    litter = [torch.full((2**n,), 0xAB, dtype=torch.uint8, device=pooled_gpu.device) for n in range(9, 25)]
    assert_solves(small, *replay(graph, out))
    assert all((bytes_ == 0xAB).all() for bytes_ in litter)


def test_graphs_that_share_a_memory_pool_replay_in_any_order(pooled_gpu):
    problems = [make_problem("bf16", lengths) for lengths in ([900, 5], [300] * 5, [1500])]
    placed, pool = pooled_gpu.put(problems), torch.cuda.graph_pool_handle()
    graphs = [capture(lambda p=p: p.decode(backend=pooled_gpu.backend), pool=pool) for p in placed]
    for which in 2, 0, 1, 0, 2:
        assert_solves(problems[which], *replay(*graphs[which]))


def test_two_graphs_and_eager_calls_run_at_once(pooled_gpu):
    problems = [make_problem("bf16", [1500, 70], seed=seed) for seed in range(3)]
    placed = pooled_gpu.put(problems)
    graphs = [capture(lambda p=p: p.decode(backend=pooled_gpu.backend)) for p in placed[:2]]
    streams, outs = [torch.cuda.Stream() for _ in graphs], [[] for _ in problems]
    torch.cuda.synchronize()
    for _ in range(10):
        for (graph, out), stream, kept in zip(graphs, streams, outs, strict=False):
            with torch.cuda.stream(stream):
                out.fill_(torch.nan)
                graph.replay()
                kept.append(out.clone())
        outs[2].append(placed[2].decode(backend=pooled_gpu.backend))
    torch.cuda.synchronize()
    for problem, kept in zip(problems, outs, strict=True):
        kept = torch.stack(kept).cpu()
        assert_solves(problem, kept[0])
        assert_same_bits(kept, kept[:1].expand_as(kept))


def test_warmup_is_enough_before_a_capture(pooled_gpu):
    problem = make_problem("fp8", [333, 44], layout="paged", heads=11)  # shapes that no other test has run
    placed, graph = pooled_gpu.put(problem), torch.cuda.CUDAGraph()
    mla.warmup(placed.q, placed.cache, placed.layout, backend=pooled_gpu.backend)
    with torch.cuda.graph(graph):
        out = placed.decode(backend=pooled_gpu.backend)
    assert_solves(problem, *replay(graph, out))
    assert_solves(problem, placed.decode(backend=pooled_gpu.backend))


@every_format
def test_a_decode_loop_of_append_decode_merge_and_dequantize_in_one_graph(pooled_gpu, format):
    problem, backend = make_problem(format, [67, 20], layout="paged"), pooled_gpu.backend
    placed, kv, slots = pooled_gpu.put((problem, torch.zeros(2, 576), ints([-1, -1])))

    def step():
        mla.append(placed.cache, kv, slots, backend=backend)
        out, lse = placed.decode(return_lse=True, backend=backend)
        tokens = mla.dequantize(placed.cache, slots, dtype=torch.float32, backend=backend)
        return *mla.merge([out], [lse], backend=backend), tokens

    graph, results = capture(step)
    for lengths in [64, 17], [65, 18], [66, 19]:
        seen = [own[:length] for own, length in zip(problem.slots, lengths, strict=True)]
        new, newest = torch.randn(2, 576), torch.stack([own[-1] for own in seen])
        mla.append(problem.cache, new, newest, backend="cpu")
        for tensor, values in (kv, new), (slots, newest), (placed.layout.tensors[2], ints(lengths)):
            tensor.copy_(values)
        out, lse, tokens = replay(graph, *results)
        assert_solves(replace(problem, slots=seen), out, lse)
        assert_same_bits(tokens, values_of(problem.cache, newest).float())
