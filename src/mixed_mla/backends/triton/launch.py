"""From checked arguments to launches."""

import torch
import triton.language as tl
from torch import Tensor

from ...cache import KVCache, Pool
from ...facts import Facts, misaligned
from ...formats import LATENT
from ...layouts import Layout
from ...spec import Spec
from .. import Launcher, address, cache_addresses
from ..streams import on_thread_stream, thread_zeros
from . import jit, merging, plan, quantize
from .arguments import IndexStrides, RowStrides, Sizes, SlotStrides, divisor
from .shapes import Shape
from .tiles import LONGEST_STEP

QUERIES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8_fnuz",
}
FLOATS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def shape_of(spec: Spec) -> Shape:
    pool, layout = spec.pool, spec.layout
    arch, format = jit.describe(spec.device)[0], pool.format.name
    tokens = Shape(arch, format).tokens
    runs = (
        pool.page_size % tokens == 0
        if layout.mode == "pages"
        else layout.mode == "contiguous" and pool.unbroken
    )
    near = all(pool.strides(facts)[1] < LONGEST_STEP.value for facts in pool.token_tensors)
    wide = layout.indices is not None and layout.indices.dtype == torch.int64
    aligned = not misaligned(spec.q, spec.q_rope, spec.out)
    return Shape(arch, format, QUERIES[spec.q.dtype], layout.mode, runs and near, wide, aligned)


def _strides(facts: Facts | None, axes: slice = slice(None)) -> IndexStrides:
    if facts is None:
        return IndexStrides()
    outer, inner, *_ = *facts.strides[axes], 0, 0
    return IndexStrides(outer, inner, facts.dtype.itemsize)


def _slot_strides(pool: Pool) -> tuple[SlotStrides, ...]:
    return tuple(map(SlotStrides._make, pool.part_strides))


def sizes_of(spec: Spec, shape: Shape) -> Sizes:
    pool, layout = spec.pool, spec.layout
    data, rope, scales = _slot_strides(pool)
    return Sizes(
        **plan.divide(shape, spec.requests, spec.queries, spec.heads, spec.device),
        q_len=0 if spec.q_indptr else spec.q_len,
        slots=pool.slots,
        pages=pool.slots // pool.page_size,
        data=data,
        rope=rope,
        scales=scales,
        q=RowStrides(*spec.row_strides(spec.q)),
        q_rope=RowStrides(*spec.row_strides(spec.q_rope or spec.q)),
        out=RowStrides(*spec.row_strides(spec.out)),
        indptr=_strides(layout.indptr),
        lengths=_strides(layout.lengths),
        q_indptr=_strides(spec.q_indptr),
        lists=_strides(layout.indices, slice(-1)),
        list_step=layout.indices.strides[-1] if layout.indices else 0,
        list_length=layout.indices.shape[-1] if layout.indices else 0,
        page_size=divisor(pool.page_size),
        last_page=int(layout.kind == "page_list_last"),
        causal=int(spec.causal and layout.kind != "sparse"),
        invariant=int(spec.batch_invariant),
    )


def build(spec: Spec) -> Launcher:
    shape = shape_of(spec)
    sizes, q_rotary_offset = sizes_of(spec, shape), LATENT * spec.q.dtype.itemsize
    run = plan.launcher(shape, sizes, spec.device)
    scratch_bytes = plan.scratch_bytes(sizes)

    def launch(
        q: Tensor,
        q_rope: Tensor | None,
        q_indptr: Tensor | None,
        q_scale: Tensor | None,
        cache: KVCache,
        layout: Layout,
        softmax_scale: float,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        indptr, indices, lengths = map(address, layout._tensors)
        data, rope, scales = cache_addresses(cache)
        rotary = q.data_ptr() + q_rotary_offset if q_rope is None else q_rope.data_ptr()
        run(
            softmax_scale,
            thread_zeros(spec.device, scratch_bytes) if on_thread_stream(spec.device) else 0,
            indptr=indptr, indices=indices, lengths=lengths, q_indptr=address(q_indptr),
            data=data, rope=rope, scales=scales,
            q=q.data_ptr(), q_rope=rotary, q_scale=address(q_scale), out=out.data_ptr(), lse=address(lse),
        )  # fmt: skip

    return Launcher(launch, scratch_bytes)


def load_codec(name: str, pool: Pool, dtype: torch.dtype) -> jit.Launch:
    encoding = quantize.Encoding(pool.format.name, FLOATS[dtype])
    return jit.load(getattr(quantize, name), encoding, pool.data.device, **quantize.OPTIONS)


def _transfer(name: str, cache: KVCache, slots: Tensor | None, latent: Tensor, rotary: Tensor) -> None:
    pool, size = cache._pool, latent.dtype.itemsize
    if reason := misaligned(pool.data, pool.rope):
        raise ValueError(f"The triton back end cannot use this cache: {reason}.")
    transfer = quantize.Transfer._make([
        *cache_addresses(cache), address(slots), latent.data_ptr(), rotary.data_ptr(), *_slot_strides(pool),
        0 if slots is None else slots.stride(0) * slots.dtype.itemsize,
        latent.stride(0) * size, rotary.stride(0) * size,
        pool.slots, int(slots is not None and slots.dtype == torch.int64), divisor(pool.page_size),
    ])  # fmt: skip
    load_codec(name, pool, latent.dtype)((len(latent), 1, 1), transfer)


def append(cache: KVCache, latent: Tensor, rotary: Tensor, slots: Tensor | None) -> None:
    _transfer("append", cache, slots, latent, rotary)


def gather(cache: KVCache, slots: Tensor | None, out: Tensor) -> None:
    _transfer("gather", cache, slots, out, out[:, LATENT:])


def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts = merging.Parts._make([*map(address, (outs, lses, out, lse)), *outs.shape])
    jit.load(merging.merge, merging.Values(FLOATS[out.dtype]), out.device)((len(out), 1, 1), parts)
