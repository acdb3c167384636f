"""The aiter interface."""

import inspect
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, assert_solves

import mixed_mla as mla
from mixed_mla.compat import aiter
from mixed_mla.compat.aiter.utility import fp4_utils
from mixed_mla.testing import make_problem


def call(problem, **changes):
    """The arguments of mla_decode_fwd."""
    indptr, pages, last = problem.layout.tensors
    return {
        "q": problem.q,
        "kv_buffer": problem.cache.data[:, :, None],
        "o": torch.full_like(problem.q[..., :512], torch.nan, dtype=torch.bfloat16).contiguous(),
        "qo_indptr": problem.q_indptr,
        "kv_indptr": indptr,
        "kv_indices": pages,
        "kv_last_page_lens": last,
        "max_seqlen_q": int(problem.q_indptr.diff().max()),
        "page_size": problem.cache.data.shape[1],
        "sm_scale": problem.softmax_scale,
        "kv_scale": problem.cache.scales,
    } | changes


def metadata(arguments, is_causal=True, *rest, is_sparse=False, **options):
    info = aiter.get_mla_metadata_info_v1(2, 1, 16, torch.bfloat16, aiter.dtypes.fp8, is_sparse)
    meta, indptr, work, *reduce = (torch.empty(shape, dtype=dtype) for shape, dtype in info)
    indices = [arguments[name] for name in ("qo_indptr", "kv_indptr", "kv_last_page_lens")]
    buffers = meta, work, indptr, *reduce
    assert aiter.get_mla_metadata_v1(*indices, 16, 1, is_causal, *buffers, *rest, **options) is None
    return {"work_meta_data": meta, "work_indptr": indptr, "work_info_set": work}


def pages(format="fp8", lengths=(70, 0, 16), q_len=(1, 1, 1), page_size=8, **options):
    return make_problem(format, lengths, layout="page_list", q_len=q_len, page_size=page_size, **options)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("format", "page_size"), [("bf16", 1), ("fp8", 1), ("fp8", 2), ("fp8_fnuz", 8), ("fp8_block", 1)]
)
def test_pages_mean_what_they_say(device, format, page_size, persistent):
    problem = pages(format, page_size=page_size)
    arguments = call(device.put(problem))
    extra = metadata(arguments) if persistent else {}
    partials, lse = aiter.mla.mla_decode_fwd(**arguments, **extra, return_lse=True)
    assert_solves(problem, arguments["o"], lse)
    assert_same_bits(partials[:, 0], arguments["o"])


@pytest.mark.parametrize("page_size", [1, 8])
def test_a_whole_length_for_the_last_page_is_capped(device, page_size):
    problem = pages(lengths=(64, 0, 16), page_size=page_size)
    arguments = call(device.put(problem), kv_last_page_lens=device.put(torch.tensor([64, 0, 16])))
    assert aiter.mla.mla_decode_fwd(**arguments)[1] is None
    assert_solves(problem, arguments["o"])


@pytest.mark.parametrize("causal", [True, False])
def test_an_fp8_query_of_several_tokens_with_the_default_scale(device, causal):
    problem = pages(q_len=(3, 1, 2), causal=causal)
    q, q_scale = problem.q.to(aiter.dtypes.fp8), torch.tensor([0.5])
    arguments = call(device.put(replace(problem, q=q)), sm_scale=None, q_scale=device.put(q_scale))
    aiter.mla.mla_decode_fwd(**arguments, **metadata(arguments, causal), causal=causal)
    assert_solves(replace(problem, q=q.double() * 0.5, softmax_scale=1 / 24), arguments["o"])


@pytest.mark.parametrize(
    "change",
    [
        {"nhead_kv": 2},
        {"logit_cap": 30.0},
        {"return_logits": True},
        {"g_kv_indptr": torch.zeros(4)},
        {"cp_world_size": 2},
        {"cp_rank": 1},
        {"page_size": 1},
        {"kv_scale": None},
        {"kv_scale": torch.ones(3)},
        {"o": torch.full((3, 16, 576), torch.nan)},
        {"kv_buffer": torch.zeros(9, 576)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_it_cannot_honour_is_named_and_nothing_is_written(change):
    arguments = call(pages(), **change)
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(change))):
        aiter.mla.mla_decode_fwd(**arguments)
    assert arguments["o"].isnan().all()


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8", "fp8_block"])
def test_a_scale_is_read_only_for_a_tensor_in_fp8(device, format):
    problem, unused = pages(format, page_size=1), device.put(torch.tensor(0.06))
    placed = device.put(problem)
    out = placed.q.new_empty(3, 16, 512)
    kv_scale = placed.cache.scales.view(()) if format == "fp8" else unused
    aiter.mla.mla_decode_fwd(**call(placed, o=out, q_scale=unused, kv_scale=kv_scale))
    assert_solves(problem, out)


def test_an_fp8_query_needs_its_scale():
    problem = pages()
    with pytest.raises(ValueError, match="needs q_scale"):
        aiter.mla.mla_decode_fwd(**call(replace(problem, q=problem.q.to(aiter.dtypes.fp8))))


def test_vllms_sparse_path_has_a_request_for_each_query(device):
    problem = pages(lengths=(40, 7, 0, 40), q_len=[1] * 4, page_size=1)
    arguments = call(device.put(problem), q_scale=device.put(torch.tensor(1.0)))
    arguments["kv_indices"] = torch.nn.functional.pad(arguments["kv_indices"], (0, 50), value=-1)
    plan = metadata(arguments, is_sparse=True, dtype_q=torch.bfloat16, dtype_kv=aiter.dtypes.d_dtypes["fp8"])
    aiter.mla.mla_decode_fwd(**arguments, **plan)
    assert_solves(problem, arguments["o"])


TUNING = 1, 16, 1, 1, True, -1, -1, False  # from page_size to intra_batch_mode
BF16 = torch.bfloat16
PARTS = {f"dtype_{tensor}_{part}": BF16 for tensor in ("q", "kv") for part in ("nope", "rope")}


@pytest.mark.parametrize(
    ("tail", "named", "refused"),
    [
        ((), PARTS | {"mla_version": 0, "is_cp_round_robin": False, "dtype_q": BF16}, None),
        ((False, 0, *[BF16] * 6), {}, None),
        ((BF16, BF16, False), {}, None),
        ((None, BF16), {"is_cp_round_robin": False}, None),
        ((BF16,), {"dtype_kv": BF16}, None),
        ((True,), {}, "is_cp_round_robin"),
        ((False, 1), {}, "mla_version"),
        ((BF16, BF16, True), {}, "is_cp_round_robin"),
        ((None, None, True), {}, "is_cp_round_robin"),
        ((BF16, BF16), {"is_cp_round_robin": True}, "is_cp_round_robin"),
    ],
)
def test_the_metadata_call_ends_in_aiters_present_order_or_its_earlier_one(tail, named, refused):
    problem = pages(page_size=1)
    arguments = call(problem)
    if refused:
        with pytest.raises(NotImplementedError, match=refused):
            metadata(arguments, True, *TUNING, *tail, **named)
    else:
        aiter.mla.mla_decode_fwd(**arguments, **metadata(arguments, True, *TUNING, *tail, **named))
        assert_solves(problem, arguments["o"])


def test_the_metadata_call_shows_aiters_present_signature():
    names = list(inspect.signature(aiter.get_mla_metadata_v1).parameters)
    assert names[20:] == ["is_cp_round_robin", "mla_version", *PARTS, "dtype_q", "dtype_kv"]


def test_metadata_that_would_change_the_result_is_refused():
    arguments = call(pages(q_len=(2, 2, 2)))
    with pytest.raises(NotImplementedError, match="topk"):
        metadata(arguments, is_sparse=True, topk=64)
    buffer = metadata(arguments, False)["work_meta_data"][:]  # only a view is left
    with pytest.raises(ValueError, match="is_causal=False"):
        aiter.mla.mla_decode_fwd(**arguments, work_meta_data=buffer)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("shape", [(-1, 64, 1, 656), (-1, 64 * 656)])
def test_planar_pages_are_refused(dtype, shape):
    arguments = call(pages("fp8_block", page_size=64))
    arguments["kv_buffer"] = arguments["kv_buffer"].view(dtype).view(shape)
    with pytest.raises(NotImplementedError, match=r"kv_buffer .* page_size of 64.* planar"):
        aiter.mla.mla_decode_fwd(**arguments)
    assert arguments["o"].isnan().all()


def test_fnuz_codes_in_656_byte_tokens_are_never_read_doubled(device, monkeypatch):
    arguments = call(device.put(problem := pages("fp8_block_fnuz", page_size=1)))
    typed = {"kv_buffer": arguments["kv_buffer"].view(torch.float8_e4m3fnuz), "kv_scale": torch.ones(1)}
    with pytest.raises(ValueError, match="kv_buffer has shape"):
        aiter.mla.mla_decode_fwd(**arguments | typed)
    monkeypatch.setattr(aiter.dtypes, "fp8", torch.float8_e4m3fnuz)  # as on gfx942
    aiter.mla.mla_decode_fwd(**arguments)
    assert_solves(problem, arguments["o"])


@pytest.mark.parametrize(("format", "latent", "rotary"), [("bf16", 256, 64), ("fp8", 512, 0)])
def test_the_widths_and_the_default_scale_follow_from_q_and_o(device, format, latent, rotary):
    placed = device.put(problem := pages(format, latent=latent, rotary=rotary))
    out = placed.q.new_empty(3, 16, latent)
    aiter.mla.mla_decode_fwd(**call(placed, o=out, sm_scale=None))
    assert_solves(replace(problem, softmax_scale=(latent + rotary) ** -0.5), out)


@pytest.mark.parametrize("width", [576, 64])
def test_the_mxfp4_helpers_agree_with_the_format(device, width):
    x = torch.randn(5, 576).bfloat16()
    codes, scales = fp4_utils.dynamic_mxfp4_quant(device.put(x)[:, :width])
    assert (codes.dtype, scales.dtype) == (aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0)
    values = fp4_utils.mxfp4_to_f32(codes) * fp4_utils.e8m0_to_f32(scales).repeat_interleave(32, 1)
    assert_same_bits(values, mla.dequantize(mla.quantize(x, "mxfp4"), dtype=torch.float32)[:, :width])
    with pytest.raises(NotImplementedError, match="shuffle"):
        fp4_utils.dynamic_mxfp4_quant(x, shuffle=True)
