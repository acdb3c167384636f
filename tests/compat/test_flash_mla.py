"""The FlashMLA interface: against float64, and against the original where it is installed."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from originals import assert_agree, clean, original
from support import assert_close, assert_lse_close, assert_same_bits, assert_solves, ints, values_of

from mixed_mla import decode, reference
from mixed_mla.bench import peers
from mixed_mla.compat import flash_mla
from mixed_mla.compat.flash_mla import _sparse, flash_mla_interface
from mixed_mla.testing import make_problem

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def mla(module, problem, **options):
    """The call as FlashMLA's users write it."""
    _, table, lengths = problem.layout.tensors
    arguments = {"k_cache": problem.cache.data[:, :, None], "block_table": table, "cache_seqlens": lengths}
    if problem.layout.kind == "sparse":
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


def test_a_dense_token_of_512_values_has_its_own_default_scale(device):
    problem = make_problem("bf16", [130, 0, 1], layout="paged", q_len=2, causal=False, rotary=0)
    out, lse = mla(flash_mla, device.put(problem), softmax_scale=None)
    assert_solves(replace(problem, softmax_scale=512**-0.5), out, ours(lse))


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
    main.layout.tensors[1][0, :, 5] = 10**6
    sink = torch.randn(16) + 4
    options = {"attn_sink": sink, "topk_length": ints([40, 0]), "extra_topk_length": ints([30, 0])}
    options |= {
        "extra_k_cache": extra.cache.data[:, :, None],
        "extra_indices_in_kvcache": extra.layout.tensors[1],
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


def paged(format="bf16", lengths=(130, 0, 9), **options):
    return make_problem(format, lengths, layout="paged", q_len=2, **{"causal": False} | options)


def sparse(seed=0, format="fp8_block", lengths=(70, 9), **options):
    return make_problem(format, lengths, layout="sparse", q_len=2, seed=seed, **options)


def beside(extra):
    return {
        "extra_k_cache": extra.cache.data[:, :, None],
        "extra_indices_in_kvcache": extra.layout.tensors[1],
    }


def v4_call(device):
    """Two problems, and the options that join them. Request 0 has garbage past its lengths; 2 is empty."""
    main, extra = sparse(0, "fp8_v4", (70, 9, 0), page_size=61), sparse(1, "fp8_v4", (40, 0, 0), page_size=2)
    main.layout.indices[0, :, 50:], extra.layout.indices[0, :, 30:] = 2**31 - 1, -(2**31)
    sink = torch.randn(16) + 4
    sink[:3] = torch.tensor([-torch.inf, torch.inf, 40])
    options = {"attn_sink": sink, "topk_length": ints([50, 70, 70]), "extra_topk_length": ints([30, 40, 0])}
    return main, extra, device.put(options) | beside(device.put(extra)) | {"softmax_scale": None}


def test_deepseek_v4_keeps_the_sink_out_of_the_lse_even_where_it_dominates(device):
    main, extra, options = v4_call(device)
    out, lse = mla(flash_mla, device.put(main), **options)
    for b, i in (0, 0), (0, 1), (1, 1):
        counts = (50, 30) if b == 0 else (9, 0)
        seen = [
            values_of(x.cache, x.slots[2 * b + i][:n]) for x, n in zip((main, extra), counts, strict=True)
        ]
        want, want_lse = reference.attend(main.q[b, i, None], torch.cat(seen), 512**-0.5)
        assert_close(out[b, i], want[0] * (want_lse[0] - options["attn_sink"].cpu()).sigmoid()[:, None])
        assert_lse_close(lse[b, :, i], want_lse[0])
    assert not out[:, :, 1].any() and not out[2].any() and lse[2].isposinf().all()
    assert_same_bits(lse, mla(flash_mla, device.put(main), **options | {"attn_sink": None})[1])


def test_a_graph_of_deepseek_v4s_call_reads_its_lengths_at_each_replay(device):
    if not device.on_gpu:
        pytest.skip("needs a GPU")
    main, _, options = v4_call(device)
    mla(flash_mla, main := device.put(main), **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = mla(flash_mla, main, **options)
    options["topk_length"][0], options["extra_topk_length"][0] = 20, 3
    graph.replay()
    for replayed, want in zip(got, mla(flash_mla, main, **options), strict=True):
        assert_same_bits(replayed, want)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, FP8])
@pytest.mark.parametrize(("format", "kv_format"), [("fp8_v4", "V4"), ("fp8_block", "V32_NO_ROPE")])
def test_kv_format_names_a_token_of_512_values(device, format, kv_format, dtype):
    problem = sparse(0, format, rotary=0)
    placed = device.put(problem)
    out, lse = mla(flash_mla, placed, k_cache=placed.cache.data[:, :, None].view(dtype), kv_format=kv_format)
    assert_solves(problem, out, ours(lse))


def with_fp8_query(problem):
    """The problem as it is sent, its descales, and the problem that they mean."""
    q, descale_q = problem.q.to(FP8), torch.tensor([0.6])
    descales = {"descale_q": descale_q, "descale_k": problem.cache.scales}
    return replace(problem, q=q), descales, replace(problem, q=q.double() * descale_q.double())


@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])
@pytest.mark.parametrize("flag", [None, False, True])
def test_dense_fp8_takes_descales_whatever_is_fp8_kvcache_says(device, format, flag):
    sent, descales, meant = with_fp8_query(paged(format, causal=True))
    out, lse = mla(flash_mla, device.put(sent), causal=True, is_fp8_kvcache=flag, **device.put(descales))
    assert out.dtype == torch.bfloat16
    assert_solves(meant, out, ours(lse))


def test_a_16_bit_query_over_dense_fp8_needs_only_descale_k(device):
    problem = paged("fp8")
    out, lse = mla(flash_mla, device.put(problem), descale_k=device.put(problem.cache.scales.view(())))
    assert_solves(problem, out, ours(lse))


def test_vllms_fp8_call_with_its_metadata_copied_into_graph_buffers(device):
    sent, descales, meant = with_fp8_query(paged("fp8", causal=True))
    placed, (scale_q, scale_k) = device.put(sent), device.put(list(descales.values()))
    _, table, lengths = placed.layout.tensors
    buffers = device.put([torch.zeros(132, 8, dtype=torch.int32), torch.zeros(65, dtype=torch.int32)])
    made = flash_mla.get_mla_metadata_dense_fp8(lengths, 32, 1)
    assert made[1].shape == (4,)
    metadata = [buffer[: x.size(0)].copy_(x) for buffer, x in zip(buffers, made, strict=True)]
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(
        placed.q, placed.cache.data[:, :, None], table, lengths, 512, *metadata,
        sent.softmax_scale, True, scale_q, scale_k,
    )  # fmt: skip
    assert_solves(meant, out, ours(lse))


@pytest.mark.parametrize("use", ["tensors", "copies", "object", "object_holding_tensors", "sglang"])
def test_metadata_serves_as_tensors_or_as_an_object_and_never_goes_stale(device, use):
    problem, stale = paged(), device.put(ints([1, 1, 1]))
    schedule, splits = flash_mla.get_mla_metadata(stale, 32, 1, is_fp8_kvcache=False)
    assert isinstance(schedule, flash_mla.FlashMLASchedMeta) and schedule.shape[1:] == (8,)
    assert [(x.dtype, x.device) for x in (schedule, splits)] == [(torch.int32, stale.device)] * 2
    assert splits.shape == (4,)
    options = {}
    if use == "copies":
        schedule, splits = torch.empty_like(schedule).copy_(schedule), splits.clone()
    elif use == "object":
        splits = None
    elif use == "object_holding_tensors":
        schedule.tile_scheduler_metadata, schedule.num_splits, splits = schedule.clone(), splits, None
    elif use == "sglang":
        tensors = flash_mla.get_mla_decoding_metadata(stale, 32, 1, None, False, None, use_legacy=True)
        schedule = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=tensors[0], num_splits=tensors[1])
        splits, options = None, {"use_legacy": True, "kv_format": None}
    out, lse = mla(
        flash_mla, device.put(problem), tile_scheduler_metadata=schedule, num_splits=splits, **options
    )
    assert_solves(problem, out, ours(lse))


@pytest.mark.parametrize("case", ["dense", "kv_heads", "sparse", "extra_and_sink"])
def test_out_is_filled_and_returned(device, case):
    problem = device.put(paged() if case in ("dense", "kv_heads") else sparse())
    options = {}
    if case == "kv_heads":
        options = {"k_cache": torch.stack([problem.cache.data, problem.cache.data.flip(-1)], 2)}
    elif case == "extra_and_sink":
        options = device.put(beside(sparse(1)) | {"attn_sink": torch.randn(16) + 4, "kv_format": "V32"})
    want = mla(flash_mla, problem, **options)
    out = torch.full_like(want[0], torch.nan)
    got = mla(flash_mla, problem, out=out, **options)
    assert got[0] is out
    assert_same_bits(out, want[0])
    assert_same_bits(got[1], want[1])


ONE_PART = torch.zeros(1, 8, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "invariant"),
    [
        ({}, False),
        ({"tile_scheduler_metadata": flash_mla.get_mla_metadata(ints([9]), 16, 1)[0]}, False),
        ({"enable_batch_invariant": True}, True),
        ({"tile_scheduler_metadata": SimpleNamespace(tile_scheduler_metadata=ONE_PART)}, True),
        ({"tile_scheduler_metadata": ONE_PART, "num_splits": ints([0, 0, 0])}, True),
    ],
)
def test_a_flag_or_a_schedule_of_one_part_asks_each_decode_for_batch_invariance(options, invariant):
    with mock.patch.object(flash_mla_interface, "decode", wraps=decode) as spy:
        mla(flash_mla, paged(), **options)
        mla(flash_mla, sparse(), **beside(sparse(1)), **options)
    assert [call.kwargs["batch_invariant"] for call in spy.call_args_list] == [invariant] * 2


def test_an_invariant_request_has_the_same_bits_alone(device):
    problem = device.put(paged(lengths=[3000, 700, 1500]))
    _, table, lengths = problem.layout.tensors
    together = mla(flash_mla, problem, enable_batch_invariant=True)
    own = {"block_table": table[1:2], "cache_seqlens": lengths[1:2], "enable_batch_invariant": True}
    for alone, among in zip(mla(flash_mla, replace(problem, q=problem.q[1:2]), **own), together, strict=True):
        assert_same_bits(alone, among[1:2])


def assert_refused(problem, name, **options):
    out = torch.full((*problem.q.shape[:-1], 512), torch.nan, dtype=torch.bfloat16)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=name):
        mla(flash_mla, problem, **{"out": out} | options)
    assert out.isnan().all()


def refusals(*changes):
    return pytest.mark.parametrize("change", changes, ids=lambda change: next(iter(change)))


@refusals(
    {"head_dim_v": 576},
    {"num_splits": ints([0])},
    {"is_fp8_kvcache": True},
    {"is_fp8_kvcache": torch.ones(1)},
    {"topk_length": ints([1])},
    {"extra_topk_length": ints([1])},
    {"attn_sink": torch.zeros(3)},
    {"attn_sink": torch.zeros(16, device="meta")},
    {"block_table": None},
    {"tile_scheduler_metadata": ints([0])},
    {"k_cache": torch.zeros(3, 64, 1, 576, dtype=FP8)},
    {"k_cache": torch.zeros(3, 64, 1, 576, dtype=torch.uint8)},
    {"k_cache": torch.zeros(3, 64, 1, 656, dtype=FP8), "descale_k": torch.ones(1)},
    {"descale_q": torch.ones(1)},
    {"descale_k": torch.ones(1)},
    {"kv_format": "V32"},
    {"out": torch.zeros(3, 2, 16, 512)},
    {"out": True},
)
def test_what_a_dense_call_cannot_honour_is_named_and_nothing_is_written(change):
    assert_refused(paged(), next(iter(change)), **change)


@refusals({"descale_q": None}, {"descale_k": None}, {"descale_q": torch.ones(3)}, {"descale_k": 0.5})
def test_a_missing_or_misshapen_descale_is_named(change):
    sent, descales, _ = with_fp8_query(paged("fp8"))
    assert_refused(sent, next(iter(change)), **descales | change)


@refusals(
    {"causal": True},
    {"is_fp8_kvcache": False},
    {"kv_format": "V32_NO_ROPE"},
    {"descale_k": torch.ones(1), "k_cache": torch.zeros(3, 64, 1, 656, dtype=FP8)},
    {"kv_format": "V41"},
    {"indices": ints([[[0]] * 3] * 2)},
    {"topk_length": ints([1])},
    {"extra_indices_in_kvcache": ints([[[0]] * 2]), "extra_k_cache": torch.zeros(3, 2, 1, 656).byte()},
    {"k_cache": torch.zeros(3, 64, 1, 352, dtype=torch.uint8)},
    {"extra_k_cache": torch.zeros(3, 2, 1, 584).byte(), "extra_indices_in_kvcache": ints([[[0]] * 2] * 2)},
)
def test_what_a_sparse_call_cannot_honour_is_named_and_nothing_is_written(change):
    assert_refused(sparse(), next(iter(change)), **change)


@pytest.mark.parametrize("name", ["k_cache", "extra_k_cache"])
@pytest.mark.parametrize(
    ("cache", "reason"),
    [
        (torch.zeros(3, 2, 1, 528).byte(), "V4.1"),
        (torch.zeros(3, 2, 1, 288).byte(), "V4.1"),
        (torch.zeros(3, 2, 1, 656).byte(), "656 bytes"),
        (torch.zeros(3, 2, 1, 584, dtype=FNUZ), "e4m3fnuz"),
        (torch.zeros(3, 2, 1, 600).byte()[..., :584], "stride"),
    ],
)
def test_a_token_that_is_not_deepseek_v4s_is_named(name, cache, reason):
    problem = sparse(0, "fp8_v4")
    assert_refused(problem, rf"\b{name}.*{reason}", **beside(problem) | {name: cache})


def test_another_width_is_refused():
    problem = sparse()
    assert_refused(replace(problem, q=problem.q[..., :320]), "q has shape .* 576 or 512")


@pytest.mark.parametrize(
    ("native", "format", "dtype"),
    [(FP8, "fp8_block_fnuz", FNUZ), (FNUZ, "fp8_block_fnuz", torch.uint8), (FNUZ, "fp8_block", FP8)],
)
def test_codes_are_what_their_dtype_says_and_bytes_are_the_cards(device, monkeypatch, native, format, dtype):
    monkeypatch.setattr(_sparse, "native_fp8", lambda: native)
    placed = device.put(problem := sparse(0, format))
    assert_solves(problem, mla(flash_mla, placed, k_cache=placed.cache.data[:, :, None].view(dtype))[0])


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


def test_we_agree_with_flash_mla_on_deepseek_v4(device):
    module = original("FlashMLA")
    main, extra = (sparse(seed, "fp8_v4", (128, 0, 70), heads=64, device=device.device) for seed in (0, 1))
    options = {"attn_sink": torch.randn(64) + 4, "topk_length": ints([100, 0, 128])}
    options = device.put(options | {"extra_topk_length": ints([128, 5, 30])}) | beside(extra)
    assert_agree(mla(flash_mla, main, **options), mla(module, main, **options))


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_we_agree_with_sglangs_flash_mla_on_either_ones_metadata(device, format):
    module = original("FlashMLA")
    if not module.__name__.startswith("sgl_kernel"):
        pytest.skip("needs sglang-kernel's FlashMLA")
    problem, options = clean(paged(format, [1000, 3, 70], heads=64)), {}
    if format == "fp8":
        problem, options, _ = with_fp8_query(problem)
    problem, options = device.put(problem), device.put(options) | {"causal": True}

    def run(decoder, planner):
        schedule, splits = planner.get_mla_metadata(problem.layout.tensors[2], 128, 1, None, format == "fp8")
        return mla(decoder, problem, tile_scheduler_metadata=schedule, num_splits=splits, **options)

    want = run(module, module)
    for planner in flash_mla, module:  # over fp8, the original rounds the weights to fp8 too
        assert_agree(run(flash_mla, planner), want, peers.COARSE if format == "fp8" else 1e-2)
