"""The aiter interface, and installing an interface under its original's name."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, assert_solves

import mixed_mla as mla
from mixed_mla import compat
from mixed_mla.compat import aiter
from mixed_mla.compat.aiter.utility import fp4_utils
from mixed_mla.testing import make_problem


def call(problem, **changes):
    """The arguments of mla_decode_fwd."""
    indptr, pages, last = problem.layout._tensors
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


def metadata(arguments, is_causal=True, **options):
    info = aiter.get_mla_metadata_info_v1(2, 1, 16, torch.bfloat16, aiter.dtypes.fp8, False)
    meta, indptr, work, *reduce = (torch.empty(shape, dtype=dtype) for shape, dtype in info)
    indices = [arguments[name] for name in ("qo_indptr", "kv_indptr", "kv_last_page_lens")]
    assert (
        aiter.get_mla_metadata_v1(*indices, 16, 1, is_causal, meta, work, indptr, *reduce, **options) is None
    )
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
        {"q_scale": torch.ones(1)},
        {"kv_buffer": torch.zeros(9, 576)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_it_cannot_honour_is_named_and_nothing_is_written(change):
    arguments = call(pages(), **change)
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(change))):
        aiter.mla.mla_decode_fwd(**arguments)
    assert arguments["o"].isnan().all()


def test_planar_pages_and_metadata_that_would_change_the_result_are_refused():
    with pytest.raises(NotImplementedError, match="page_size"):
        aiter.mla.mla_decode_fwd(**call(pages("fp8_block")))
    arguments = call(pages(q_len=(2, 2, 2)))
    for name, value in ("topk", 64), ("is_cp_round_robin", True):
        with pytest.raises(NotImplementedError, match=name):
            metadata(arguments, **{name: value})
    with pytest.raises(ValueError, match="is_causal=False"):
        aiter.mla.mla_decode_fwd(**arguments, **metadata(arguments, False))


@pytest.mark.parametrize("width", [576, 64])
def test_the_mxfp4_helpers_agree_with_the_format(device, width):
    x = torch.randn(5, 576).bfloat16()
    codes, scales = fp4_utils.dynamic_mxfp4_quant(device.put(x)[:, :width])
    assert (codes.dtype, scales.dtype) == (aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0)
    values = fp4_utils.mxfp4_to_f32(codes) * fp4_utils.e8m0_to_f32(scales).repeat_interleave(32, 1)
    assert_same_bits(values, mla.dequantize(mla.quantize(x, "mxfp4"), dtype=torch.float32)[:, :width])
    with pytest.raises(NotImplementedError, match="shuffle"):
        fp4_utils.dynamic_mxfp4_quant(x, shuffle=True)


def test_an_interface_takes_its_originals_name_only_on_request():
    program = """
import sys
from mixed_mla import compat
from mixed_mla.compat import aiter as ours
assert "aiter" not in sys.modules
for name in *compat.NAMES, "aiter":
    compat.install(name)
import aiter.jit.utils.chip_info, flashinfer.mla
from aiter.mla import mla_decode_fwd
from aiter.utility.fp4_utils import dynamic_mxfp4_quant
from flash_mla import flash_mla_with_kvcache
from flashinfer import BatchMLAPagedAttentionWrapper
assert aiter is ours and mla_decode_fwd is ours.mla.mla_decode_fwd
assert flashinfer.mla.BatchMLAPagedAttentionWrapper is BatchMLAPagedAttentionWrapper
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_install_refuses_an_unknown_name_and_an_original_in_use(monkeypatch):
    with pytest.raises(ValueError, match="name is 'triton'"):
        compat.install("triton")
    monkeypatch.setitem(sys.modules, "aiter", torch)
    with pytest.raises(RuntimeError, match="already imported"):
        compat.install("aiter")
