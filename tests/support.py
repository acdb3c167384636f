"""What the tests share. Problems are made and judged on the host; only the call itself runs on a target."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor

import mixed_mla as mla
from mixed_mla import formats
from mixed_mla.backends.cuda import jit
from mixed_mla.data import host
from mixed_mla.layouts import Layout
from mixed_mla.runtime import dispatch
from mixed_mla.runtime.checks import result_dtype
from mixed_mla.testing import LAYOUTS, TOLERANCE, Problem, relative_error

FORMATS = formats.USUAL  # tests/api/test_widths.py has the other widths
UNWRITTEN = 768.0  # exact in every dtype, and far from any result

every_format = pytest.mark.parametrize("format", FORMATS)
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Under Sparse, each query has a list of its own: there is no causal mask, and no packed q.
dense_layouts = pytest.mark.parametrize("layout", ["ragged", "paged", "page_list"])


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device

    def __str__(self):
        return self.backend if self.backend == self.device.type else f"{self.backend}@{self.device.type}"

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    def put(self, thing):
        """A copy on the device. A view keeps its strides, its alignment and the memory round it."""
        match thing:
            case Tensor():
                storage = storage_of(thing).to(self.device, copy=True).untyped_storage()
                copy = torch.empty(0, dtype=thing.dtype, device=self.device)
                return copy.set_(storage, thing.storage_offset(), thing.shape, thing.stride())
            case tuple() | list():
                return type(thing)(map(self.put, thing))
            case dict():
                return {name: self.put(value) for name, value in thing.items()}
            case mla.KVCache():
                data, scales, rope = self.put((thing.data, thing.scales, thing.rope))
                return mla.KVCache(data, thing.format, scales=scales, rope=rope, latent=thing.latent)
            case Layout():
                return Layout(thing.kind, *self.put(thing.tensors))
            case Problem():
                names = "q", "cache", "layout", "q_indptr", "sinks", "mask", "extra"
                return replace(thing, **{name: self.put(getattr(thing, name)) for name in names})
        return thing

    def decode(self, problem, *, fill=torch.nan, **options):
        """`(out, lse)` on the host, of a problem on the host. By default `out` starts as `fill`."""
        if "out" not in options:
            q = problem.q if isinstance(problem.q, Tensor) else problem.q[0]
            dtype = result_dtype(q.dtype, formats.FORMATS[problem.cache.format])
            options["out"] = torch.full((*q.shape[:-1], problem.cache.latent), fill, dtype=dtype)
        out, lse = self.put(problem).decode(return_lse=True, backend=self.backend, **self.put(options))
        return out.cpu(), lse.cpu()

    def check(self, problem, *, batch_invariant=False, **changes):
        """Decode the problem, with some fields given in another form, and judge it. Returns `(out, lse)`."""
        out, lse = self.decode(replace(problem, **changes), batch_invariant=batch_invariant)
        assert_solves(problem, out, lse)
        return out, lse


HOST = Target("cpu", torch.device("cpu"))
EMULATED = Target("hopper", torch.device("cpu"))  # while an emulator.Card is plugged in
INTERPRETED = Target("triton", torch.device("cpu"))  # while an interpreter.Card is
AMD = Target("cdna4", torch.device("cpu"))  # while an amd.Card is


def has_amd_emulator():
    """It is in tinygrad's repository, and not in its package."""
    found = find_spec("tinygrad")
    return bool(found and found.origin and (Path(found.origin).parent.parent / "test/mockgpu/amd").is_dir())


@contextmanager
def serving_cpu(backend):
    """A GPU back end accepts CPU tensors, where it is asked for by name."""
    order = tuple(sorted(dispatch.BACKENDS, key=lambda name: name != "cpu"))
    with (
        mock.patch.object(backend, "unavailable", lambda _: None),
        mock.patch.object(dispatch, "BACKENDS", order),
    ):
        try:
            yield
        finally:
            dispatch.forget()


def assert_close(got, want, label="out"):
    assert got.shape == want.shape
    error = relative_error(got.cpu(), want)
    assert error <= TOLERANCE, f"{label} has a relative error of {error:.3g}"


def assert_lse_close(got, want):
    """An absolute error in an LSE is a relative one in the weight that `merge` gives its part."""
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.cpu().double(), want, atol=TOLERANCE, rtol=1e-5)


def assert_solves(problem, out, lse=None, *, but=()):
    """Each request is right, but for those named. Under Sparse, each query counts as a request."""
    assert out.shape == (*problem.q.shape[:-1], problem.cache.latent)
    outs, lses = problem.split(out.cpu()), None if lse is None else problem.split(lse.cpu())
    for request, (want, want_lse) in enumerate(problem.expected()):
        if request not in but:
            assert_close(outs[request], want, f"request {request}")
            assert not outs[request][want_lse.isneginf()].any(), f"request {request}: a blind row is not 0"
            if lses is not None:
                assert_lse_close(lses[request], want_lse)


def assert_same_bits(got, want):
    """NaN payloads aside."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = got.cpu(), want.cpu()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[want.element_size()]
    wrong = got.view(bits) != want.view(bits)
    if want.is_floating_point():
        wrong &= ~(got.float().isnan() & want.float().isnan())
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        pytest.fail(
            f"{int(wrong.sum())} of {wrong.numel()} differ. At {first}: {got[first].item()}, "
            f"expected {want[first].item()}."
        )


def assert_compiles_without_spills(variant):
    cubin, report = jit.compile_variant(variant)
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}, report
    assert jit.SLOWED not in report


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def storage_of(tensor):
    """All the bytes of the allocation that a tensor is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def spread(tensor, gap=16, start=32):
    """The same values in a view from byte `start`, with `gap` bytes of 0xFF after each row and page.

    The allocation ends with the last value, so that a memory checker sees a read past it.
    """
    size, strides = tensor.element_size(), [1]
    for length in reversed(tensor.shape[1:]):
        strides.insert(0, strides[0] * length + gap // size)
    reach = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    buffer = torch.full((start + reach * size,), 0xFF, dtype=torch.uint8)
    view = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, start // size)
    view.view(torch.uint8).copy_(tensor.view(torch.uint8))
    return view


def with_tensors(cache, **changes):
    tensors = {"data": cache.data, "scales": cache.scales, "rope": cache.rope, **changes}
    return mla.KVCache(format=cache.format, latent=cache.latent, **tensors)


def rope_apart(cache):
    cut = cache.data.shape[-1] * cache.latent // cache._pool.widths.total
    return with_tensors(cache, data=cache.data[..., :cut].contiguous(), rope=spread(cache.data[..., cut:]))


def values_of(cache, slots):
    """The float64 values in some slots of a cache on the host."""
    return host.read(cache, slots, torch.float64)


def token_bytes(cache, slot):
    """A view of the bytes of one slot of `cache.data`."""
    return cache.data.view(torch.uint8).flatten(0, -2)[slot]


def pair(values, latent=512):
    """`[..., width]` as a (latent, rotary) pair of tensors that share no memory."""
    return values[..., :latent].contiguous(), values[..., latent:].contiguous()


def some_requests(problem, begin, end):
    """The problem of the requests from `begin` up to `end`, over the same cache."""
    kind, (indptr, indices, lengths) = problem.layout.kind, problem.layout.tensors
    layout = Layout(
        kind,
        None if indptr is None else indptr[begin : end + 1],
        indices[begin:end] if kind in ("paged", "sparse") else indices,
        None if lengths is None else lengths[begin:end],
    )
    if kind == "sparse":
        lists = indices.shape[1]
        slots = problem.slots[begin * lists : end * lists]
        return replace(problem, q=problem.q[begin:end], layout=mla.Sparse(*layout.tensors[1:]), slots=slots)
    q, q_indptr = problem.q[begin:end], None
    if problem.q_indptr is not None:
        bounds = problem.q_indptr[begin : end + 1]
        q, q_indptr = problem.q[bounds[0] : bounds[-1]], bounds - bounds[0]
    return replace(problem, q=q, layout=layout, q_indptr=q_indptr, slots=problem.slots[begin:end])
