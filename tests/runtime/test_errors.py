"""A wrong argument raises an error that names it, before anything is written."""

import pytest
import torch
from support import UNWRITTEN

import mixed_mla as mla

BF16, FP16, FP8, F32, F64 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float32, torch.float64
U8, I16, I32 = torch.uint8, torch.int16, torch.int32


class Maker:
    """Makes tensors on one device. Their values do not matter, since no kernel may run."""

    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def ints(self, *shape):
        return self(*shape, dtype=I32)

    def huge(self, *shape, dtype=BF16):
        """A tensor that takes the memory of one row, or of one element if it has one axis."""
        return self(shape[-1] if len(shape) > 1 else 1, dtype=dtype).expand(shape)


elsewhere = Maker("meta")


def cases(table):
    """Each row: the error's type, a pattern of its message, and a function of a Maker."""
    return pytest.mark.parametrize(("error", "message", "make"), table, ids=[row[1] for row in table])


def fp8_q(t, **changes):
    return {"q": t(2, 4, 576, dtype=FP8), "q_scale": t(1, dtype=F32), **changes}


# Changes to a good call of 2 requests and 4 heads over a bf16 cache.
DECODE = [
    (TypeError, "q is a NoneType", lambda t: {"q": None}),
    (TypeError, "q is a tuple", lambda t: {"q": (t(2, 4, 512),)}),
    (ValueError, "q has shape .*512.*576", lambda t: {"q": t(2, 4, 512)}),
    (ValueError, "q has shape .*batch, heads", lambda t: {"q": t(2, 576)}),
    (ValueError, "q has shape .*q_len", lambda t: {"q": t(2, 1, 1, 4, 576)}),
    (ValueError, "q has shape .*a head or more", lambda t: {"q": t(2, 0, 576)}),
    (ValueError, "q has a batch of 3 .*layout has 2", lambda t: {"q": t(3, 4, 576)}),
    (TypeError, "q has dtype torch.float32", lambda t: {"q": t(2, 4, 576, dtype=F32)}),
    (TypeError, "q has dtype torch.float16.*'bf16'", lambda t: {"q": t(2, 4, 576, dtype=FP16)}),
    (ValueError, "q has stride 2", lambda t: {"q": t(2, 4, 1152)[..., ::2]}),
    (ValueError, "q is on device meta", lambda t: {"q": elsewhere(2, 4, 576)}),
    (ValueError, "q requires a gradient", lambda t: {"q": t(2, 4, 576).requires_grad_()}),
    (ValueError, "q has 2,147,483,648 rows; the limit", lambda t: {"q": t.huge(2, 2**23, 128, 576)}),
    (ValueError, "q has shape .*first of a", lambda t: {"q": (t(2, 4, 576), t(2, 4, 64))}),
    (ValueError, "q's rotary part has shape", lambda t: {"q": (t(2, 4, 512), t(2, 1, 64))}),
    (TypeError, "q's rotary part has dtype", lambda t: {"q": (t(2, 4, 512), t(2, 4, 64, dtype=FP16))}),
    (ValueError, "q's rotary part has stride", lambda t: {"q": (t(2, 4, 512), t(2, 4, 128)[..., ::2])}),
    (ValueError, "q's rotary part is on device", lambda t: {"q": (t(2, 4, 512), elsewhere(2, 4, 64))}),
    (ValueError, "bfloat16: q_scale goes with", lambda t: {"q_scale": t(1, dtype=F32)}),
    (ValueError, "e4m3fn: q_scale goes with", lambda t: fp8_q(t, q_scale=None)),
    (TypeError, "q_scale is a float", lambda t: fp8_q(t, q_scale=0.5)),
    (TypeError, "q_scale has dtype", lambda t: fp8_q(t, q_scale=t(1))),
    (ValueError, "q_scale has shape", lambda t: fp8_q(t, q_scale=t(2, dtype=F32))),
    (ValueError, "q_scale is on device", lambda t: fp8_q(t, q_scale=elsewhere(1, dtype=F32))),
    (TypeError, "q_indptr is a list", lambda t: {"q_indptr": [0, 1, 2]}),
    (TypeError, "q_indptr has dtype", lambda t: {"q_indptr": t(3, dtype=F32)}),
    (ValueError, "q_indptr has shape", lambda t: {"q_indptr": t.ints(3, 1)}),
    (ValueError, "q_indptr has a batch of 1", lambda t: {"q_indptr": t.ints(2)}),
    (ValueError, "q_indptr is on device", lambda t: {"q_indptr": elsewhere.ints(3)}),
    (ValueError, "q has shape .*with q_indptr", lambda t: {"q": t(2, 1, 4, 576), "q_indptr": t.ints(3)}),
    (
        ValueError,
        "q_indptr does not go",
        lambda t: {"layout": mla.Sparse(t.ints(2, 8)), "q_indptr": t.ints(3)},
    ),
    (TypeError, "cache is a Tensor", lambda t: {"cache": t(8, 576)}),
    (ValueError, "cache.data has shape", lambda t: {"cache": mla.KVCache(t(2, 4, 1, 576))}),
    (ValueError, "cache is on meta", lambda t: {"cache": mla.KVCache(elsewhere(8, 576))}),
    (TypeError, "layout is a Tensor", lambda t: {"layout": t.ints(3)}),
    (ValueError, "layout's indptr is on device", lambda t: {"layout": mla.Ragged(elsewhere.ints(3))}),
    (ValueError, "indices has shape .*each query", lambda t: {"layout": mla.Sparse(t.ints(2, 3, 8))}),
    (TypeError, "out is a list", lambda t: {"out": []}),
    (ValueError, "out has shape", lambda t: {"out": t(2, 4, 576)}),
    (TypeError, "out has dtype", lambda t: {"out": t(2, 4, 512, dtype=F32)}),
    (ValueError, "out has stride", lambda t: {"out": t(2, 4, 1024)[..., ::2]}),
    (ValueError, "out .*overlap", lambda t: {"out": t(2, 1, 512).expand(2, 4, 512)}),
    (ValueError, "out is on device", lambda t: {"out": elsewhere(2, 4, 512)}),
    (TypeError, "softmax_scale is a NoneType", lambda t: {"softmax_scale": None}),
    (TypeError, "softmax_scale is a Tensor", lambda t: {"softmax_scale": torch.tensor(0.1)}),
    (ValueError, "softmax_scale is nan", lambda t: {"softmax_scale": torch.nan}),
    (ValueError, "softmax_scale is inf", lambda t: {"softmax_scale": torch.inf}),
    (TypeError, "causal is None", lambda t: {"causal": None}),
    (TypeError, "return_lse is 'yes'", lambda t: {"return_lse": "yes"}),
    (TypeError, "batch_invariant is 2", lambda t: {"batch_invariant": 2}),
    (ValueError, "backend is 'tpu'", lambda t: {"backend": "tpu"}),
]


@cases(DECODE)
def test_decode_names_a_wrong_argument_and_writes_nothing(target, error, message, make):
    t, out = Maker(target.device), target.put(torch.full((2, 4, 512), UNWRITTEN, dtype=BF16))
    good = {"q": t(2, 4, 576), "cache": mla.KVCache(t(8, 576)), "out": out, "softmax_scale": 0.1}
    good |= {"layout": mla.Ragged(target.put(torch.tensor([0, 4, 8]))), "backend": target.backend}
    arguments = good | make(t)
    with pytest.raises(error, match=message):
        mla.decode(**arguments)
    assert (out.cpu() == UNWRITTEN).all()


def test_softmax_scale_has_no_default():
    t = Maker("cpu")
    with pytest.raises(TypeError, match="softmax_scale"):
        mla.decode(t(1, 4, 576), mla.KVCache(t(8, 576)), mla.Ragged(t.ints(2)))


def test_a_layout_left_on_the_host_is_named(gpu):
    t = Maker(gpu.device)
    layout = mla.Ragged(torch.tensor([0, 8]))
    with pytest.raises(ValueError, match="layout's indptr is on device cpu, but q is on cuda"):
        mla.decode(t(1, 4, 576), mla.KVCache(t(8, 576)), layout, softmax_scale=0.1, backend=gpu.backend)


def mxfp4(t, scales):
    return mla.KVCache(t(2, 4, 288, dtype=U8), "mxfp4", scales=scales)


def fp8(t, scales):
    return mla.KVCache(t(8, 576, dtype=FP8), scales=scales)


CACHES = [
    (TypeError, "data is a list", lambda t: mla.KVCache([])),
    (TypeError, "data has dtype .*Pass format", lambda t: mla.KVCache(t(8, 576, dtype=U8))),
    (TypeError, "data has dtype .*'fp16'", lambda t: mla.KVCache(t(8, 576), "fp16")),
    (ValueError, "format is 'int4'", lambda t: mla.KVCache(t(8, 576), "int4")),
    (ValueError, "data has shape .*576", lambda t: mla.KVCache(t(8, 528))),
    (ValueError, "data has shape .*656", lambda t: mla.KVCache(t(8, 576, dtype=U8), "fp8_block")),
    (ValueError, "data has stride 8", lambda t: mla.KVCache(t(576, 8).T)),
    (ValueError, "data has 2,147,483,648 slots; the limit", lambda t: mla.KVCache(t.huge(2**25, 64, 576))),
    (ValueError, "takes no scales", lambda t: mla.KVCache(t(8, 576), scales=t(1, dtype=F32))),
    (ValueError, "needs scales: one float32", lambda t: fp8(t, None)),
    (TypeError, "scales is a float", lambda t: fp8(t, 0.5)),
    (TypeError, "scales has dtype torch.bfloat16", lambda t: fp8(t, t(1))),
    (ValueError, r"scales has shape \(8,\)", lambda t: fp8(t, t(8, dtype=F32))),
    (ValueError, "scales is on device", lambda t: fp8(t, elsewhere(1, dtype=F32))),
    (ValueError, "needs scales: 18", lambda t: mxfp4(t, None)),
    (TypeError, "scales has dtype torch.float32", lambda t: mxfp4(t, t(2, 4, 18, dtype=F32))),
    (ValueError, r"scales has shape \(2, 4, 16\)", lambda t: mxfp4(t, t(2, 4, 16, dtype=U8))),
    (ValueError, r"scales has shape \(4, 2, 18\)", lambda t: mxfp4(t, t(4, 2, 18, dtype=U8))),
    (ValueError, r"scales has shape \(7, 18\)", lambda t: mxfp4(t, t(7, 18, dtype=U8))),
    (ValueError, "scales has stride", lambda t: mxfp4(t, t(18, 8, dtype=U8).T)),
    (ValueError, "data has shape .*when rope", lambda t: mla.KVCache(t(8, 576), rope=t(8, 64))),
    (ValueError, "rope has shape .*last axis", lambda t: mla.KVCache(t(8, 512), rope=t(8, 48))),
    (ValueError, "rope has shape .*a row for each", lambda t: mla.KVCache(t(8, 512), rope=t(7, 64))),
    (TypeError, "rope has dtype", lambda t: mla.KVCache(t(8, 512), rope=t(8, 64, dtype=FP16))),
    (ValueError, "rope is on device", lambda t: mla.KVCache(t(8, 512), rope=elsewhere(8, 64))),
    (ValueError, "rope cannot", lambda t: mla.KVCache(t(8, 528, dtype=U8), "fp8_block", rope=t(8, 64))),
    (ValueError, "pages is -1", lambda t: mla.KVCache.empty(-1, 4, "bf16")),
    (TypeError, "pages is a float", lambda t: mla.KVCache.empty(2.0, 4, "bf16")),
    (ValueError, "page_size is 0", lambda t: mla.KVCache.empty(2, 0, "bf16")),
    (
        ValueError,
        "page_size is 2,147,483,648 slots; the limit",
        lambda t: mla.KVCache.empty(2**25, 64, "bf16"),
    ),
    (ValueError, "needs scale: .*448", lambda t: mla.KVCache.empty(2, 4, "fp8")),
    (ValueError, "takes no scale:", lambda t: mla.KVCache.empty(2, 4, "mxfp4", scale=1.0)),
    (ValueError, "scale is 0.0", lambda t: mla.KVCache.empty(2, 4, "fp8", scale=0)),
    (ValueError, "scale is 1e-60", lambda t: mla.KVCache.empty(2, 4, "fp8", scale=1e-60)),
    (TypeError, "scale is a str", lambda t: mla.KVCache.empty(2, 4, "fp8", scale="auto")),
]

LAYOUTS = [
    (TypeError, "indptr is a list", lambda t: mla.Ragged([0, 4])),
    (TypeError, "indptr is None", lambda t: mla.Ragged(None)),
    (TypeError, "indptr has dtype", lambda t: mla.Ragged(t(3, dtype=I16))),
    (ValueError, r"indptr has shape \(0,\)", lambda t: mla.Ragged(t.ints(0))),
    (ValueError, r"indptr has shape \(3, 1\)", lambda t: mla.Ragged(t.ints(3, 1))),
    (ValueError, "indptr has 2,147,483,648 .*the limit", lambda t: mla.Ragged(t.huge(2**31, dtype=I32))),
    (ValueError, "lengths has shape .*of indptr", lambda t: mla.Ragged(t.ints(3), t.ints(3))),
    (ValueError, "table has shape", lambda t: mla.Paged(t.ints(4), t.ints(4))),
    (TypeError, "table has dtype", lambda t: mla.Paged(t(2, 4, dtype=F32), t.ints(2))),
    (ValueError, "table has .*the limit", lambda t: mla.Paged(t.ints(1, 1).expand(1, 2**31), t.ints(1))),
    (TypeError, "lengths is None", lambda t: mla.Paged(t.ints(2, 4), None)),
    (TypeError, "lengths has dtype", lambda t: mla.Paged(t.ints(2, 4), t(2, dtype=F32))),
    (ValueError, "lengths has shape .*of table", lambda t: mla.Paged(t.ints(2, 4), t.ints(3))),
    (ValueError, "lengths is on device", lambda t: mla.Paged(t.ints(2, 4), elsewhere.ints(2))),
    (ValueError, "pages has shape", lambda t: mla.PageList(t.ints(3), t.ints(2, 4))),
    (ValueError, "pages has .*the limit", lambda t: mla.PageList(t.ints(3), t.huge(2**31, dtype=I32))),
    (ValueError, "last_page_lengths has shape", lambda t: mla.PageList(t.ints(3), t.ints(4), t.ints(3))),
    (
        ValueError,
        "Both last_page",
        lambda t: mla.PageList(t.ints(3), t.ints(4), t.ints(2), lengths=t.ints(2)),
    ),
    (ValueError, "indices has shape", lambda t: mla.Sparse(t.ints(8))),
    (ValueError, "indices has .*the limit", lambda t: mla.Sparse(t.ints(1, 1).expand(1, 2**31))),
    (ValueError, "lengths has shape .*of indices", lambda t: mla.Sparse(t.ints(2, 3, 8), t.ints(2, 2))),
]


@cases(CACHES + LAYOUTS)
def test_a_cache_or_a_layout_names_a_wrong_argument(error, message, make):
    with pytest.raises(error, match=message):
        make(Maker("cpu"))


# Changes to a good call that appends 2 tokens.
APPEND = [
    (TypeError, "cache is a Tensor", lambda t: {"cache": t(8, 576)}),
    (ValueError, "data .*overlap", lambda t: {"cache": mla.KVCache(t.huge(8, 576))}),
    (ValueError, "cache.data has shape", lambda t: {"cache": mla.KVCache(t(2, 4, 1, 576))}),
    (TypeError, "kv is a NoneType", lambda t: {"kv": None}),
    (ValueError, "kv has shape", lambda t: {"kv": t(2, 512)}),
    (TypeError, "kv has dtype", lambda t: {"kv": t(2, 576, dtype=F64)}),
    (ValueError, "kv has stride", lambda t: {"kv": t(576, 2).T}),
    (ValueError, "kv is on device", lambda t: {"kv": elsewhere(2, 576)}),
    (ValueError, "kv's rotary part has shape", lambda t: {"kv": (t(2, 512), t(1, 64))}),
    (TypeError, "slots is None", lambda t: {"slots": None}),
    (TypeError, "slots is a list", lambda t: {"slots": [0, 1]}),
    (ValueError, "slots has shape", lambda t: {"slots": t.ints(3)}),
    (TypeError, "slots has dtype", lambda t: {"slots": t(2, dtype=I16)}),
    (ValueError, "slots is on device", lambda t: {"slots": elsewhere.ints(2)}),
    (
        ValueError,
        "slots has .*the limit",
        lambda t: {"kv": t.huge(2**31, 576), "slots": t.huge(2**31, dtype=I32)},
    ),
    (ValueError, "backend is 'tpu'", lambda t: {"backend": "tpu"}),
]


@cases(APPEND)
def test_append_names_a_wrong_argument_and_writes_nothing(target, error, message, make):
    data, kv, slots = target.put((torch.zeros(8, 576, dtype=BF16), torch.ones(2, 576), torch.tensor([0, 1])))
    good = {"cache": mla.KVCache(data), "kv": kv, "slots": slots, "backend": target.backend}
    arguments = good | make(Maker(target.device))
    with pytest.raises(error, match=message):
        mla.append(**arguments)
    assert not data.cpu().any()


def lses(t, *shape):
    return t(*shape, dtype=F32)


OTHERS = [
    (ValueError, "format is 'int4'", lambda t: mla.quantize(t(2, 576), "int4")),
    (ValueError, "kv has 500 values", lambda t: mla.quantize(t(2, 500), "fp8")),
    (TypeError, "kv has dtype", lambda t: mla.quantize(t(2, 576, dtype=FP8), "fp8")),
    (ValueError, "kv has .*the limit", lambda t: mla.quantize(t.huge(2**31, 576), "fp8")),
    (ValueError, "takes no scale", lambda t: mla.quantize(t(2, 576), "bf16", scale=1.0)),
    (ValueError, "scale is nan", lambda t: mla.quantize(t(2, 576), "fp8", scale=torch.nan)),
    (TypeError, "cache is a Tensor", lambda t: mla.dequantize(t(8, 576))),
    (TypeError, "dtype is torch.int32", lambda t: mla.dequantize(mla.KVCache(t(8, 576)), dtype=I32)),
    (TypeError, "slots has dtype", lambda t: mla.dequantize(mla.KVCache(t(8, 576)), t(2))),
    (ValueError, "slots is on device", lambda t: mla.dequantize(mla.KVCache(t(8, 576)), elsewhere.ints(2))),
    (
        ValueError,
        "slots .*the limit",
        lambda t: mla.dequantize(mla.KVCache(t(8, 576)), t.huge(2**31, dtype=I32)),
    ),
    (TypeError, "outs must be", lambda t: mla.merge([], [])),
    (ValueError, "in outs differ", lambda t: mla.merge([t(4, 512), t(3, 512)], lses(t, 2, 4))),
    (TypeError, "outs has dtype", lambda t: mla.merge(t(2, 4, 512, dtype=F64), lses(t, 2, 4))),
    (ValueError, "outs has shape", lambda t: mla.merge(t(0, 4, 512), lses(t, 0, 4))),
    (
        ValueError,
        "outs .*the limit",
        lambda t: mla.merge(t.huge(1, 2**31, 8), lses(t, 1, 1).expand(1, 2**31)),
    ),
    (TypeError, "lses has dtype", lambda t: mla.merge(t(2, 4, 512), t(2, 4))),
    (ValueError, "lses has shape", lambda t: mla.merge(t(2, 4, 512), lses(t, 4, 2))),
    (ValueError, "lses is on device", lambda t: mla.merge(t(2, 4, 512), lses(elsewhere, 2, 4))),
]


@cases(OTHERS)
def test_quantize_dequantize_and_merge_name_a_wrong_argument(target, error, message, make):
    with pytest.raises(error, match=message):
        make(Maker(target.device))
