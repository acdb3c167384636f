"""The FlashInfer interface: against float64, and against the original where it is installed."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from originals import assert_agree, clean, original
from support import assert_close, assert_lse_close, assert_same_bits, assert_solves, ints, pair

from mixed_mla.bench import peers
from mixed_mla.compat import flashinfer
from mixed_mla.compat.flashinfer.mla import MLAPlanMetadata
from mixed_mla.testing import make_problem

FP8 = torch.float8_e4m3fn
SCALES = {"ckv_scale": 0.037, "kpe_scale": 0.037}  # make_problem's


def planned(module, problem, rotary=64, wrapper=None, **options):
    """The index tensors arrive on the CPU."""
    data, (indptr, pages, _) = problem.cache.data, problem.layout.tensors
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


def tabled(format="bf16", lengths=(130, 0, 9), **options):
    return make_problem(format, lengths, layout="paged", q_len=[2, 1, 3], page_size=16, **options)


def fields(problem):
    """Those of both forms of metadata, on the CPU, for a problem with a table."""
    q_indptr, table, lengths = (x.cpu() for x in (problem.q_indptr, *problem.layout.tensors[1:]))
    own = [row[: math.ceil(n / 16)] for row, n in zip(table, lengths.tolist(), strict=True)]
    indptr = ints([0, *map(len, own)]).cumsum(0).int()
    csr = {"qo_indptr": q_indptr, "kv_indptr": indptr, "kv_indices": torch.cat(own), "kv_len_arr": lengths}
    return csr, {"cum_seq_lens_q": q_indptr, "block_tables": table, "seq_lens": lengths}


def current(module, problem, form="csr", wrapper=None, **options):
    """A wrapper that is planned as release 0.7.8 asks."""
    data, (csr, dense) = problem.cache.data, fields(problem)
    wrapper = wrapper or module.BatchMLAPagedAttentionWrapper(data.new_empty(128 << 20, dtype=torch.uint8))
    given = {"csr": csr, "dense": dense, "dual": csr | dense}.get(form)
    where = (
        dense | {"max_q_len": 3}
        if form == "flat"
        else {"metadata": getattr(module.mla.MLAPlanMetadata, form)(**given)}
    )
    sizes = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 16}
    rest = {"causal": problem.causal, "sm_scale": problem.softmax_scale}
    wrapper.plan(
        **where | sizes | rest | {"q_data_type": problem.q.dtype, "kv_data_type": data.dtype} | options
    )
    return wrapper


@pytest.mark.parametrize("form", ["csr", "dense", "dual", "flat"])
@pytest.mark.parametrize("mode", ["base2", "basee"])
def test_each_form_of_metadata_with_a_declared_lse(device, form, mode):
    problem = tabled(causal=mode == "base2")
    placed = device.put(problem)
    wrapper = current(flashinfer, placed, form, lse_mode=mode, output_dtype=torch.bfloat16, enable_pdl=False)
    for tensor in placed.layout.tensors[1:]:  # a plan is a copy
        tensor.zero_()
    out, lse = wrapper.run(
        query=placed.q, kv_cache=placed.cache.data, return_lse=True, return_lse_base_on_e=mode == "basee"
    )
    assert_solves(problem, out, lse if mode == "basee" else lse * math.log(2))


@pytest.mark.parametrize(
    "shape",
    [pair, lambda x: x.split([512, 64], -1), lambda x: (x, pair(x)), lambda x: (pair(x), x)],
    ids=["apart", "adjacent", "both", "both_reversed"],
)
def test_a_query_and_a_cache_may_each_come_in_parts(device, shape):
    problem = tabled()
    placed = device.put(problem)
    wrapper = current(flashinfer, placed, query_layout="split", kv_cache_layout="split")
    assert_solves(problem, wrapper.run(query=shape(placed.q), kv_cache=shape(placed.cache.data)))
    assert_solves(problem, wrapper.run(*pair(placed.q), kv_cache=shape(placed.cache.data)))


@pytest.mark.parametrize("q_scale", [None, 0.6, torch.tensor(0.6)], ids=["default", "float", "tensor"])
@pytest.mark.parametrize(("rotary", "ratio"), [(64, 1), (64, 2.7), (0, 1)])
def test_an_fp8_query_gives_bf16(device, q_scale, rotary, ratio):
    problem = tabled("fp8")
    placed, width = device.put(replace(problem, q=problem.q.to(FP8))), 512 + rotary
    wrapper = current(flashinfer, placed, head_dim_kpe=rotary, lse_mode="base2")
    out, lse = wrapper.run(
        query=placed.q[..., :width], kv_cache=placed.cache.data[..., :width], return_lse=True,
        q_scale=device.put(q_scale), ckv_scale=0.037, kpe_scale=0.037 * ratio,
    )  # fmt: skip
    q = placed.q.cpu().double() * (1 if q_scale is None else 0.6)
    q[..., 512:] *= ratio if rotary else 0
    assert out.dtype == torch.bfloat16
    assert_solves(replace(problem, q=q), out, lse * math.log(2))


@pytest.mark.parametrize(
    ("format", "latent", "rotary"), [("bf16", 256, 32), ("fp8", 128, 64), ("fp16", 256, 0)]
)
def test_other_widths(device, format, latent, rotary):
    placed = device.put(problem := tabled(format, latent=latent, rotary=rotary))
    wrapper = current(flashinfer, placed, head_dim_ckv=latent, head_dim_kpe=rotary)
    scales = SCALES if format == "fp8" else {}
    assert_solves(problem, wrapper.run(query=placed.q, kv_cache=placed.cache.data, **scales))


def test_a_sink_is_one_more_token_of_value_zero_and_counts_in_the_lse(device):
    problem, sinks = tabled(), torch.randn(16) + 3
    sinks[0] = -torch.inf
    placed = device.put(problem)
    arguments = {"query": placed.q, "kv_cache": placed.cache.data, "sinks": device.put(sinks)}
    out, lse = current(flashinfer, placed, use_sinks=True, lse_mode="base2").run(**arguments, return_lse=True)
    plain, plain_lse = (torch.cat(part) for part in zip(*problem.expected(), strict=True))
    total = (plain_lse.exp() + sinks.exp()).log()
    assert_close(out, plain * (plain_lse - total).exp().nan_to_num(0)[..., None])
    assert_lse_close(lse * math.log(2), total)
    assert not out[2].any()
    assert_same_bits(current(flashinfer, placed, use_sinks=True).run(**arguments), out)


def replayer(device, call):
    """A function that repeats a call: from a graph, on a GPU."""
    call()
    if not device.on_gpu:
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


@pytest.mark.parametrize("buffered", [True, False])
def test_a_graph_replays_the_latest_dense_metadata(device, buffered):
    """From the constructor's buffers, or with none from the caller's tensors."""
    problem = tabled("fp8")
    problem = replace(problem, q=problem.q.to(FP8))
    placed, out = device.put(problem), device.put(torch.empty(6, 16, 512, dtype=torch.bfloat16))
    buffers = device.put([torch.zeros(n, dtype=torch.int32) for n in (4, 4, 10, 3)]) if buffered else []
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(out, True, *buffers)
    lengths = device.put(ints([1, 0, 1]))
    metadata = MLAPlanMetadata.dense(placed.q_indptr, placed.layout.tensors[1], lengths)
    current(flashinfer, placed, wrapper=wrapper, metadata=metadata)
    replay = replayer(
        device, lambda: wrapper.run(query=placed.q, kv_cache=placed.cache.data, out=out, **SCALES)
    )
    lengths.copy_(ints([130, 0, 9]))
    current(flashinfer, placed, wrapper=wrapper, metadata=metadata)
    # A plan that a replay could not follow is refused, and changes nothing.
    with pytest.raises(ValueError, match="kv_indices" if buffered else "seq_lens"):
        longer = replace(metadata, seq_lens=lengths + 16)
        current(flashinfer, placed, wrapper=wrapper, metadata=longer)
    replay()
    assert_solves(problem, out)


def test_a_graph_with_no_buffers_cannot_take_a_list_of_pages():
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(torch.empty(1), use_cuda_graph=True)
    with pytest.raises(ValueError, match="use_cuda_graph needs a buffer"):
        current(flashinfer, tabled(), wrapper=wrapper)


@pytest.mark.parametrize("name", ["qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"])
def test_two_forms_of_metadata_must_agree(name):
    csr, dense = fields(tabled())
    csr[name] = csr[name] + 1
    with pytest.raises(ValueError, match=f"{name} disagrees"):
        current(flashinfer, tabled(), metadata=MLAPlanMetadata.dual(**csr, **dense))


def refusals(*changes):
    return pytest.mark.parametrize("change", changes, ids=lambda change: next(iter(change)))


@refusals(
    {"head_dim_ckv": 384},
    {"head_dim_kpe": 16},
    {"page_size": 0},
    {"causal": None},
    {"q_data_type": torch.float32},
    {"kv_data_type": torch.uint8},
    {"use_profiler": True},
    {"output_dtype": torch.float16},
    {"output_scale": "per-tensor"},
    {"scale_mode": "bmm-scalar"},
    {"skip_softmax": True},
    {"lse_mode": "natural"},
    {"query_layout": "planar"},
    {"kv_cache_layout": "planar"},
    {"metadata": None},
    {"metadata": ints([0, 1])},
    {"metadata": MLAPlanMetadata(), "seq_lens": ints([1])},
)
def test_what_a_plan_cannot_honour_is_named(change):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=next(iter(change))):
        current(flashinfer, tabled(), **change)


@refusals({"kv_indices": None}, {"kv_len_arr": ints([1, 1])}, {"kv_indptr": torch.zeros(4)})
def test_a_bad_field_of_the_metadata_is_named(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        current(flashinfer, tabled(), metadata=MLAPlanMetadata(**fields(tabled())[0] | change))


def assert_refused(wrapper, problem, name, **options):
    out = torch.full((6, 16, 512), torch.nan, dtype=torch.bfloat16)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=name):
        wrapper.run(**{"query": problem.q, "kv_cache": problem.cache.data, "out": out} | options)
    assert out.isnan().all()


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in inspect.signature(flashinfer.BatchMLAPagedAttentionWrapper.run).parameters
        if name != "self"
    ],
)
def test_no_argument_of_run_is_ignored(name):
    problem = tabled()
    assert_refused(current(flashinfer, problem), problem, name, **{name: torch.ones(1)})


@pytest.mark.parametrize(
    ("name", "plan", "run"),
    [
        ("lse_mode", {"lse_mode": "basee"}, {"return_lse": True}),
        ("lse_mode", {"lse_mode": "base2"}, {"return_lse": True, "return_lse_base_on_e": True}),
        ("lse_mode", {"lse_mode": "base2"}, {}),
        ("lse has shape", {"lse_mode": "base2"}, {"lse": torch.zeros(16, 6)}),
        ("lse is on", {"lse_mode": "base2"}, {"lse": torch.zeros(6, 16, device="meta")}),
        ("sinks", {"use_sinks": True}, {}),
        ("sinks has shape", {"use_sinks": True}, {"sinks": torch.zeros(1)}),
        ("query has shape", {"num_heads": 8}, {}),
        ("kv_cache has shape", {"page_size": 64}, {}),
        ("kpe_scale", {}, {"kpe_scale": None}),
        ("ckv_scale", {}, {"ckv_scale": 0.0}),
        ("ckv_scale", {}, {"ckv_scale": torch.ones(4)}),
    ],
)
def test_a_run_must_keep_to_its_plan(name, plan, run):
    problem = tabled("fp8")
    assert_refused(current(flashinfer, problem, **plan), problem, name, **SCALES | run)


@pytest.mark.parametrize("method", ["__init__", "plan", "run"])
def test_our_arguments_are_flashinfers(method):
    if (module := peers.find("FlashInfer")) is None:
        pytest.skip("needs FlashInfer")
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (getattr(each.BatchMLAPagedAttentionWrapper, method) for each in (flashinfer, module))
    )
    assert ours == theirs


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize(("causal", "natural"), [(False, False), (True, True)])
def test_we_agree_with_flashinfer(device, format, causal, natural):
    problem, results = device.put(clean(listed(format, [1000, 0, 70], causal=causal))), []
    scales = {"ckv_scale": 0.037, "kpe_scale": 0.02} if format == "fp8" else {}
    for module in flashinfer, original("FlashInfer"):
        wrapper, tensors = planned(module, problem, scale_mode="kv-per-tensor" if scales else "default")
        results.append(wrapper.run(*tensors, return_lse=True, return_lse_base_on_e=natural, **scales))
    assert_agree(*results)


@pytest.mark.parametrize(
    ("form", "mode", "format", "scales"),
    [
        ("csr", "base2", "bf16", {}),
        ("dense", "basee", "bf16", {}),
        ("dual", "base2", "fp8", SCALES),
        ("csr", "basee", "fp8", SCALES | {"q_scale": 0.5}),
        ("dense", "base2", "fp8", SCALES | {"q_scale": 0.5, "kpe_scale": 0.02}),
    ],
)
def test_we_agree_with_flashinfers_current_call(device, form, mode, format, scales):
    module, problem = original("FlashInfer"), clean(tabled(format, [1000, 0, 70], causal=mode == "basee"))
    problem = device.put(replace(problem, q=problem.q.to(FP8)) if "q_scale" in scales else problem)
    arguments = {"query": problem.q, "kv_cache": problem.cache.data, "return_lse_base_on_e": mode == "basee"}
    assert_agree(
        *(
            current(each, problem, form, lse_mode=mode).run(**arguments, **scales, return_lse=True)
            for each in (flashinfer, module)
        )
    )
