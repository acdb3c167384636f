"""From checked arguments to launches."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from ...cache import KVCache, Pool
from ...data.facts import Facts
from ...layouts import Addressing
from .. import contract
from ..contract import Call, Launch, Spec, Transfer, address, cache_addresses
from ..streams import on_thread_stream, thread_zeros
from . import jit, merging, plan, quantize
from .arguments import NO_OPTIONS, IndexStrides, Options, RowStrides, Sizes, SlotStrides, divisor
from .elements import BF16, E4M3, E4M3_FNUZ, FP16, FP32
from .formats import TRAITS
from .shapes import ROWS, Shape
from .words import LONGEST_STEP

ELEMENT_OF = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: FP32,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e4m3fnuz: E4M3_FNUZ,
}


def shape_of(spec: Spec) -> Shape:
    pool, mode = spec.pool, spec.mode
    shape = Shape(
        arch=jit.describe(spec.device)[0],
        format=TRAITS[pool.format.name],
        latent=pool.widths.latent,
        rotary=pool.widths.rotary,
        query=ELEMENT_OF[spec.q_dtype],
        result=ELEMENT_OF[spec.out_dtype],
        mode=mode,
        wide=spec.index_dtype == torch.int64,
        aligned=not spec.unaligned,
        sinks="sinks" in spec.options,
        masked="mask" in spec.options,
    )
    runs = pool.page_size % shape.tokens == 0 if mode == "pages" else mode == "contiguous" and pool.unbroken
    near = all(pool.strides(facts)[1] < LONGEST_STEP.value for facts in pool.token_tensors)
    return replace(shape, runs=runs and near)


def _strides(facts: Facts | None, axes: slice = slice(None)) -> IndexStrides:
    if facts is None:
        return IndexStrides()
    outer, inner, *_ = *facts.strides[axes], 0, 0
    return IndexStrides(outer, inner, facts.dtype.itemsize)


def _slot_strides(pool: Pool) -> tuple[SlotStrides, ...]:
    return tuple(map(SlotStrides._make, pool.part_strides))


class Launcher:
    def __init__(self, spec: Spec) -> None:
        pool = spec.pool
        data, rope, scales = _slot_strides(pool)
        self.spec, self.shape = spec, shape_of(spec)
        self.rotary_offset = pool.widths.latent * spec.q_dtype.itemsize
        self.sizes = partial(
            Sizes,
            q_len=spec.q_len,
            slots=pool.slots,
            pages=pool.slots // pool.page_size,
            data=data,
            rope=rope,
            scales=scales,
            page_size=divisor(pool.page_size),
            last_page=int(spec.kind == "page_list_last"),
            causal=int(spec.masks),
            invariant=int("batch_invariant" in spec.options),
        )

    def _sizes(self, sizes: contract.Sizes) -> Sizes:
        spec = self.spec
        return self.sizes(
            **plan.divide(self.shape, sizes.requests, sizes.queries, spec.heads, spec.device),
            q=RowStrides(*sizes.q),
            q_rope=RowStrides(*sizes.q_rope),
            out=RowStrides(*sizes.out),
            q_indptr=_strides(sizes.q_indptr),
        )

    def summary(self, sizes: contract.Sizes) -> str:
        shape, own = self.shape, self._sizes(sizes)
        return (
            f"{self.spec.pool.format.name} on {shape.arch}, addressing by {shape.mode}, tiles of "
            f"{shape.tokens} tokens by {ROWS.value} query rows; {plan.programs_of(own)} programs in crews "
            f"of {own.crew.value} take {self.spec.shares}"
        )

    def scratch_bytes(self, sizes: contract.Sizes) -> int:
        return plan.scratch_bytes(self.shape, self._sizes(sizes))

    def warm_up(self, sizes: contract.Sizes) -> None:
        plan.launcher(self.shape, self._sizes(sizes), self.spec.device)

    def bind(self, sizes: contract.Sizes) -> Launch:
        own = self._sizes(sizes)

        @lru_cache(maxsize=1)  # a step's layers share a layout
        def over(layout: Addressing) -> jit.Launch:
            whole = own._replace(
                indptr=_strides(layout.indptr),
                lengths=_strides(layout.lengths),
                lists=_strides(layout.indices, slice(-1)),
                list_step=layout.indices.strides[-1] if layout.indices else 0,
                list_length=layout.indices.shape[-1] if layout.indices else 0,
            )
            return plan.launcher(self.shape, whole, self.spec.device)

        return partial(self._launch, over, plan.scratch_bytes(self.shape, own), sizes.mask)

    def _launch(
        self,
        over: Callable[[Addressing], jit.Launch],
        scratch_bytes: int,
        mask_strides: tuple[int, ...],
        call: Call,
    ) -> None:
        device, q, run = self.spec.device, call.q.data_ptr(), over(call.layout._addressing)
        indptr, indices, lengths = map(address, call.layout.tensors)
        data, rope, scales = cache_addresses(call.cache)
        plain = call.sinks is None and call.mask is None
        run(
            call.softmax_scale,
            thread_zeros(device, scratch_bytes) if on_thread_stream(device) else 0,
            NO_OPTIONS if plain else Options(address(call.sinks), address(call.mask), *mask_strides),
            indptr=indptr,
            indices=indices,
            lengths=lengths,
            q_indptr=address(call.q_indptr),
            data=data,
            rope=rope,
            scales=scales,
            q=q,
            q_rope=address(call.q_rope) or q + self.rotary_offset,
            q_scale=address(call.q_scale),
            out=address(call.out),
            lse=address(call.lse),
        )


def build_transfer(name: str, pool: Pool, dtype: torch.dtype) -> Transfer:
    encoding, size = quantize.encoding_of(pool.format, ELEMENT_OF[dtype].cell), dtype.itemsize
    kernel = jit.load(getattr(quantize, name), encoding, pool.data.device, **quantize.OPTIONS)
    data_strides, rope_strides, scale_strides = _slot_strides(pool)
    page_size, rotary_offset = divisor(pool.page_size), pool.format.parts.latent * size

    def transfer(cache: KVCache, latent: Tensor, rotary: Tensor | None, slots: Tensor | None) -> None:
        rotary, offset = (latent, rotary_offset) if rotary is None else (rotary, 0)
        data, rope, scales = cache_addresses(cache)
        arguments = quantize.Transfer(
            data=data,
            rope=rope,
            scales=scales,
            slots=address(slots),
            latent=latent.data_ptr(),
            rotary=rotary.data_ptr() + offset,
            data_strides=data_strides,
            rope_strides=rope_strides,
            scale_strides=scale_strides,
            slots_stride=0 if slots is None else slots.stride(0) * slots.itemsize,
            latent_stride=latent.stride(0) * size,
            rotary_stride=rotary.stride(0) * size,
            slot_count=pool.slots,
            wide=int(slots is not None and slots.dtype == torch.int64),
            page_size=page_size,
        )
        kernel((len(latent), 1, 1), arguments)

    return transfer


build = Launcher
build_append, build_gather = partial(build_transfer, "append"), partial(build_transfer, "gather")


def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    parts, rows, width = outs.shape
    arguments = merging.Parts(
        outs=outs.data_ptr(),
        lses=lses.data_ptr(),
        out=out.data_ptr(),
        lse=lse.data_ptr(),
        parts=parts,
        rows=rows,
        width=width,
    )
    jit.load(merging.merge, merging.Values(ELEMENT_OF[out.dtype].cell), out.device)((rows, 1, 1), arguments)
