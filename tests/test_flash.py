"""The FlashMLA and FlashInfer interfaces: against float64, and against the originals where installed."""

import math
from dataclasses import replace

import pytest
import torch
from support import assert_close, assert_lse_close, assert_solves, ints, values_of

from mixed_mla import reference
from mixed_mla.bench import peers
from mixed_mla.compat import flash_mla, flashinfer
from mixed_mla.testing import make_problem, relative_error


def mla(module, problem, **options):
    """The call as FlashMLA's users write it."""
    _, table, lengths = problem.layout._tensors
    arguments = {"k_cache": problem.cache.data[:, :, None], "block_table": table, "cache_seqlens": lengths}
    if problem.cache.format == "fp8_block":
        arguments |= {"block_table": None, "indices": table, "is_fp8_kvcache": True}
    arguments |= {"head_dim_v": 512, "tile_scheduler_metadata": module.get_mla_metadata()[0]}
    return module.flash_mla_with_kvcache(
        problem.q, **arguments | {"softmax_scale": problem.softmax_scale} | options
    )


def ours(lse):
    assert not lse.isneginf().any() and lse.is_contiguous()
    return lse.where(~lse.isposinf(), -torch.inf).transpose(1, 2)


@pytest.mark.parametrize("format", ["bf16", "fp16"])
@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_flash_mla_dense_is_not_causal_by_default(device, format, options):
    problem = make_problem(format, [130, 0, 1], layout="paged", q_len=2, causal=bool(options))
    out, lse = mla(flash_mla, device.put(problem), softmax_scale=None, **options)
    assert_solves(replace(problem, softmax_scale=1 / 24), out, ours(lse))


def test_each_kv_head_serves_adjacent_query_heads(device):
    first = make_problem("bf16", [130, 9], layout="paged", q_len=1, heads=8)
    second = replace(first, q=-first.q, cache=type(first.cache)(first.cache.data.flip(-1)))
    k_cache = torch.stack([first.cache.data, second.cache.data], 2)
    both = replace(first, q=torch.cat([first.q, second.q], 2))
    out, lse = mla(flash_mla, device.put(both), k_cache=device.put(k_cache))
    for problem, own, own_lse in zip((first, second), out.chunk(2, 2), ours(lse).chunk(2, 2), strict=True):
        assert_solves(problem, own, own_lse)


def test_flash_mla_sparse_with_sinks_a_second_cache_and_indices_past_the_end(device):
    main, extra = (make_problem("fp8_block", [70, 0], layout="sparse", q_len=2, seed=seed) for seed in (0, 1))
    main.layout._tensors[1][0, :, 5] = 10**6
    sink = torch.randn(16) + 4
    options = {"attn_sink": sink, "topk_length": ints([40, 0]), "extra_topk_length": ints([30, 0])}
    options |= {
        "extra_k_cache": extra.cache.data[:, :, None],
        "extra_indices_in_kvcache": extra.layout._tensors[1],
    }
    out, lse = mla(flash_mla, device.put(main), **device.put(options))
    for i in range(2):
        seen = (
            values_of(main.cache, main.slots[i][:40][torch.arange(40) != 5]),
            values_of(extra.cache, extra.slots[i][:30]),
        )
        want, want_lse = reference.attend(main.q[0, i, None], torch.cat(seen), main.softmax_scale)
        assert_close(out[0, i], want[0] * (want_lse[0] - sink).sigmoid()[:, None])
        assert_lse_close(lse[0, :, i], want_lse[0])
    assert not out[1].any() and lse[1].isposinf().all()


@pytest.mark.parametrize(
    "change",
    [
        {"head_dim_v": 576},
        {"num_splits": ints([0])},
        {"is_fp8_kvcache": True},
        {"topk_length": ints([1])},
        {"extra_topk_length": ints([1])},
        {"attn_sink": torch.zeros(3)},
        {"block_table": None},
        {"tile_scheduler_metadata": ints([0])},
        {"k_cache": torch.zeros(3, 64, 1, 576, dtype=torch.float8_e4m3fn)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_flash_mla_names_what_it_cannot_honour(change):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=next(iter(change))):
        mla(flash_mla, make_problem("bf16", [9], layout="paged", q_len=1), **change)


def planned(module, problem, rotary=64, wrapper=None, **options):
    """The index tensors arrive on the CPU."""
    data, (indptr, pages, _) = problem.cache.data, problem.layout._tensors
    wrapper = wrapper or module.mla.BatchMLAPagedAttentionWrapper(
        data.new_empty(128 << 20, dtype=torch.uint8)
    )
    indices = [x.cpu() for x in (problem.q_indptr, indptr, pages, ints([len(own) for own in problem.slots]))]
    sizes = problem.q.shape[1], 512, rotary, data.shape[1]
    wrapper.plan(
        *indices, *sizes, problem.causal, problem.softmax_scale, problem.q.dtype, data.dtype, **options
    )
    return wrapper, [part for x in (problem.q, data) for part in (x[..., :512], x[..., 512 : 512 + rotary])]


def listed(format="bf16", lengths=(130, 0, 9), **options):
    return make_problem(format, lengths, layout="page_list", q_len=[2, 1, 3], page_size=16, **options)


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("natural", [False, True])
def test_flashinfer_fills_the_callers_buffers_in_its_own_base(device, format, causal, natural):
    problem = listed(format, causal=causal)
    wrapper, tensors = planned(flashinfer, device.put(problem))
    out, lse = device.put((torch.empty(6, 16, 512, dtype=problem.q.dtype), torch.empty(6, 16)))
    scales = {"ckv_scale": 0.037, "kpe_scale": 0.037} if format == "fp8" else {}
    got = wrapper.run(*tensors, out, lse, True, return_lse_base_on_e=natural, **scales)
    assert got[0] is out and got[1] is lse
    assert_solves(problem, out, lse if natural else lse * math.log(2))


@pytest.mark.parametrize(("rotary", "ratio"), [(64, 2.7), (0, 1)])
def test_flashinfer_takes_a_rotary_scale_of_its_own_or_no_rotary_part(device, rotary, ratio):
    problem = listed("fp8")
    wrapper, tensors = planned(flashinfer, device.put(problem), rotary)
    out = wrapper.run(*tensors, ckv_scale=0.037, kpe_scale=0.037 * ratio)
    q = problem.q.double()
    q[..., 512:] *= ratio if rotary else 0
    assert_solves(replace(problem, q=q), out)


def test_a_graph_replays_flashinfers_latest_plan(device):
    problem, buffers = listed(), device.put([torch.zeros(n, dtype=torch.int32) for n in (4, 4, 50, 3)])
    placed, wrapper = (
        device.put(problem),
        flashinfer.BatchMLAPagedAttentionWrapper(buffers[0], True, *buffers),
    )
    _, tensors = planned(flashinfer, replace(placed, slots=[x[:1] for x in problem.slots]), wrapper=wrapper)
    out = wrapper.run(*tensors)
    if device.on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            wrapper.run(*tensors, out=out)
    planned(flashinfer, placed, wrapper=wrapper)
    graph.replay() if device.on_gpu else wrapper.run(*tensors, out=out)
    assert_solves(problem, out)
    assert buffers[3].tolist() == [130, 0, 9]
    with pytest.raises(ValueError, match="kv_indices"):
        planned(flashinfer, listed(lengths=[900, 0, 9]), wrapper=wrapper)


@pytest.mark.parametrize("name", ["o_scale", "ckv_scale_arr", "page_table", "ckv_scale", "lse", "sinks"])
def test_flashinfer_names_what_it_cannot_honour(name):
    wrapper, tensors = planned(flashinfer, listed())
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=name):
        wrapper.run(*tensors, **{name: torch.ones(1)})


def original(name):
    if not torch.cuda.is_available() or (module := peers.find(name)) is None:
        pytest.skip(f"needs {name} on a GPU")
    return module


def clean(problem):
    """The originals read whole pages, and every entry of a table."""
    data = problem.cache.data.view(torch.uint8)
    data[(data == 0xFF).all(-1)] = 0
    if problem.layout._kind == "paged":
        problem.layout._tensors[1].clamp_(max=len(data) - 1)
    return problem


def assert_agree(got, want):
    """Each may be the tolerance away from float64."""
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    assert max(map(relative_error, got[0], want[0])) < 1e-2
    torch.testing.assert_close(got[1], want[1], atol=1e-2, rtol=0)


@pytest.mark.parametrize("case", ["dense", "causal", "fp16", "kv_heads", "sparse", "sinks"])
def test_we_agree_with_flash_mla(device, case):
    sparse = case in ("sparse", "sinks")
    format = "fp8_block" if sparse else "fp16" if case == "fp16" else "bf16"
    lengths, layout = ([256, 0, 70], "sparse") if sparse else ([1000, 0, 70], "paged")
    module, problem = (
        original("FlashMLA"),
        device.put(clean(make_problem(format, lengths, layout=layout, heads=64, q_len=2))),
    )
    options = {
        "causal": {"causal": True},
        "kv_heads": {"k_cache": torch.stack([problem.cache.data, problem.cache.data.flip(-1)], 2)},
        "sinks": {"attn_sink": torch.randn(64, device=device.device) + 4},
    }.get(case, {})
    assert_agree(mla(flash_mla, problem, **options), mla(module, problem, **options))


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize(("causal", "natural"), [(False, False), (True, True)])
def test_we_agree_with_flashinfer(device, format, causal, natural):
    problem, results = device.put(clean(listed(format, [1000, 0, 70], causal=causal))), []
    scales = {"ckv_scale": 0.037, "kpe_scale": 0.02} if format == "fp8" else {}
    for module in flashinfer, original("FlashInfer"):
        wrapper, tensors = planned(module, problem, scale_mode="kv-per-tensor" if scales else "default")
        results.append(wrapper.run(*tensors, return_lse=True, return_lse_base_on_e=natural, **scales))
    assert_agree(*results)
