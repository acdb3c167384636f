"""From checked arguments to launches."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...cache import KVCache, Pool
from .. import contract
from ..contract import Spec, Transfer, address, cache_addresses
from . import jit, merging, plan, quantize
from .arguments import divisor
from .binding import Binder, slot_strides
from .division import average_rows, programs_of
from .elements import BF16, E4M3, E4M3_FNUZ, FP16, FP32
from .formats import TRAITS
from .shapes import Shape
from .words import LONGEST_STEP

ELEMENT_OF = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: FP32,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e4m3fnuz: E4M3_FNUZ,
}


def shape_of(spec: Spec, rows: int) -> Shape:
    """For requests of so many rows."""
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
        invariant="batch_invariant" in spec.options,
        uneven=not spec.q_len,
    )
    shape = plan.fitted(shape, rows)
    runs = pool.page_size % shape.tokens == 0 if mode == "pages" else mode == "contiguous" and pool.unbroken
    near = all(pool.strides(facts)[1] < LONGEST_STEP.value for facts in pool.token_tensors)
    return replace(shape, runs=runs and near)


class Launcher(Binder):
    def __init__(self, spec: Spec) -> None:
        """Only a packed q's rows follow the batch, and under batch invariance not even those may."""
        shapes = [shape := shape_of(spec, spec.heads * (1 if spec.mode == "slots" else spec.q_len or 1))]
        if not spec.q_len and not shape.invariant:
            shapes += [shape_of(spec, rows) for rows in shape.heights if rows > shape.rows]
        super().__init__(spec, plan, shapes)

    def shape_for(self, sizes: contract.Sizes) -> Shape:
        return plan.tallest(self.shapes, average_rows(sizes.requests, sizes.queries, self.spec.heads))

    def summary(self, sizes: contract.Sizes) -> str:
        shape = self.shape_for(sizes)
        own = self.own_sizes(shape, sizes)
        return (
            f"{self.spec.pool.format.name} on {shape.arch}, addressing by {shape.mode}, tiles of "
            f"{shape.tokens} tokens by {shape.rows} query rows; {programs_of(own)} programs in crews "
            f"of {own.planned.size.value} take {self.spec.shares}"
        )


def build_transfer(name: str, pool: Pool, dtype: torch.dtype) -> Transfer:
    encoding, size = quantize.encoding_of(pool.format, ELEMENT_OF[dtype].cell), dtype.itemsize
    kernel = jit.load(getattr(quantize, name), encoding, pool.data.device, **quantize.OPTIONS)
    data_strides, rope_strides, scale_strides = slot_strides(pool)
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
