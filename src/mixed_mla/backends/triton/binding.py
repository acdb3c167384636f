"""From a checked call to the arguments of arguments.py."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from ...cache import Pool
from ...data.facts import Facts
from ...layouts import Addressing
from .. import contract
from ..contract import Call, Launch, Spec, address, cache_addresses
from ..sms import usable
from ..streams import on_thread_stream, thread_zeros
from . import jit
from .arguments import IndexStrides, Options, RowStrides, Sizes, SlotStrides, divisor


def _strides(facts: Facts | None, axes: slice = slice(None)) -> IndexStrides:
    if facts is None:
        return IndexStrides()
    outer, inner, *_ = *facts.strides[axes], 0, 0
    return IndexStrides(outer, inner, facts.dtype.itemsize)


def slot_strides(pool: Pool) -> tuple[SlotStrides, ...]:
    return tuple(map(SlotStrides._make, pool.part_strides))


class Binder:
    """A `Launcher` but for its summary. `plan` is a module like plan.py, and `shapes` its constants."""

    def __init__(self, spec: Spec, plan: ModuleType, shapes: list[Any]) -> None:
        pool = spec.pool
        data, rope, scales = slot_strides(pool)
        self.spec, self.plan, self.shapes = spec, plan, shapes
        self.sms = usable(jit.describe(spec.device)[1])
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
        )

    def shape_for(self, sizes: contract.Sizes) -> Any:
        return self.shapes[0]

    def own_sizes(self, shape: Any, sizes: contract.Sizes) -> Sizes:
        return self.sizes(
            **self.plan.divide(shape, sizes.requests, sizes.queries, self.spec.heads, self.sms),
            q=RowStrides(*sizes.q),
            q_rope=RowStrides(*sizes.q_rope),
            out=RowStrides(*sizes.out),
            q_indptr=_strides(sizes.q_indptr),
        )

    def scratch_bytes(self, sizes: contract.Sizes) -> int:
        shape = self.shape_for(sizes)
        return self.plan.scratch_bytes(shape, self.own_sizes(shape, sizes))

    def warm_up(self, sizes: contract.Sizes) -> None:
        for shape in self.shapes:
            self.plan.launcher(shape, self.own_sizes(shape, sizes), self.spec.device)

    def bind(self, sizes: contract.Sizes) -> Launch:
        shape = self.shape_for(sizes)
        own = self.own_sizes(shape, sizes)

        @lru_cache(maxsize=1)  # a step's layers share a layout
        def over(layout: Addressing) -> jit.Launch:
            whole = own._replace(
                indptr=_strides(layout.indptr),
                lengths=_strides(layout.lengths),
                lists=_strides(layout.indices, slice(-1)),
                list_step=layout.indices.strides[-1] if layout.indices else 0,
                list_length=layout.indices.shape[-1] if layout.indices else 0,
            )
            return self.plan.launcher(shape, whole, self.spec.device)

        return partial(self._launch, over, self.plan.scratch_bytes(shape, own), sizes.mask)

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
            *(() if plain else (Options(address(call.sinks), address(call.mask), *mask_strides),)),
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
