"""Launches csrc/decode.cu."""

from functools import cache

from ...data import torch_private
from ...layouts import Addressing
from ..contract import Call, Launch, Sizes, Spec, address
from ..cuda import driver
from ..sms import usable
from . import arguments, scratch, variants
from .arguments import ARGUMENTS, EXTENDED, MASK_STRIDES, OPTIONS, SHAPES


class Launcher:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.gpu, self.sms = spec, spec.device.index, usable(driver.sm_count(spec.device))
        self.of_spec = arguments.of_spec(spec)
        self.of_extra = arguments.of_spec(spec.extra) if spec.extra else b""
        self.compiled = (spec.options | {"extra"} if spec.extra else spec.options).intersection(
            variants.COMPILED
        )
        self.extended = not self.compiled.isdisjoint(variants.EXTENDING)
        self.rotary_offset = spec.pool.widths.latent * spec.q_dtype.itemsize
        self.kernel = cache(self._kernel)

    def _kernel(self, rows: int) -> tuple[driver.Kernel, scratch.Scratch]:
        spec = self.spec
        variant = variants.variant(spec.pool.format, spec.mode, rows, self.compiled)
        kernel = driver.load(variant, spec.device, variants.THREADS, variants.SHARED_BYTES)
        return kernel, self._scratch(rows)

    def _scratch(self, rows: int) -> scratch.Scratch:
        spec = self.spec
        return scratch.sized(spec.device, rows, spec.pool.widths.latent, "batch_invariant" in spec.options)

    def _plan(self, sizes: Sizes) -> variants.Plan:
        return variants.plan(self.spec, sizes.requests, sizes.queries, self.sms)

    def summary(self, sizes: Sizes) -> str:
        spec, plan = self.spec, self._plan(sizes)
        return (
            f"{spec.pool.format.name}, addressing by {spec.mode}, tiles of {arguments.TILE} tokens by "
            f"{plan.rows} query rows; {plan.blocks} blocks in crews of {plan.grid.crew} "
            f"take {spec.shares}{', those of extra among them' if spec.extra else ''}"
        )

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self._scratch(self._plan(sizes).rows).total_bytes

    def warm_up(self, sizes: Sizes) -> None:
        for rows in (self._plan(sizes).rows,) if self.spec.q_len else variants.ROWS:
            self.kernel(rows)

    def bind(self, sizes: Sizes) -> Launch:
        return _Bound(self, self._plan(sizes), sizes).launch


class _Bound:
    __slots__ = "blocks", "kernel", "last", "launcher", "mask_strides", "of_grid", "of_rows", "scratch"

    def __init__(self, launcher: Launcher, plan: variants.Plan, sizes: Sizes) -> None:
        self.launcher, self.blocks = launcher, plan.blocks
        self.kernel, self.scratch = launcher.kernel(plan.rows)
        self.of_rows = arguments.of_rows(sizes)
        self.of_grid = arguments.of_grid(plan, sizes.requests, sizes.queries)
        self.mask_strides = sizes.mask
        # A step's layers share a layout, and so `Shapes`.
        self.last: tuple[Addressing | None, bytes] = None, b""

    def _shapes(self, of_spec: bytes, layout: Addressing) -> bytes:
        of_layout = arguments.of_layout(layout)
        return SHAPES.pack(OfSpec=of_spec, OfLayout=of_layout, OfRows=self.of_rows, OfGrid=self.of_grid)

    def _extended(self, first: bytes, call: Call) -> bytes:
        request, query, token = self.mask_strides
        strides = MASK_STRIDES.pack(request=request, query=query, token=token)
        options = OPTIONS.pack(
            sinks=address(call.sinks),
            mask=address(call.mask),
            mask_strides=strides,
            lse_without_sinks=call.lse_without_sinks,
        )
        extra = b""
        if call.extra:
            cache, layout = call.extra
            extra = arguments.of_source(
                cache, layout, self._shapes(self.launcher.of_extra, layout._addressing)
            )
        return EXTENDED.pack(first=first, extra=extra, options=options)

    def launch(self, call: Call) -> None:
        launcher, layout, (known, shapes) = self.launcher, call.layout._addressing, self.last
        if layout is not known:
            shapes = self._shapes(launcher.of_spec, layout)
            self.last = layout, shapes
        (data, scales, rope), (indptr, indices, lengths) = call.cache._planes, call.layout.tensors
        stream, q = torch_private.current_stream(launcher.gpu), call.q.data_ptr()
        memory, borrowed = self.scratch.take(stream)
        try:
            argument = ARGUMENTS.pack(  # Python passes 15 keywords quickly, and more through a dictionary
                indptr=0 if indptr is None else indptr.data_ptr(),
                lengths=0 if lengths is None else lengths.data_ptr(),
                indices=0 if indices is None else indices.data_ptr(),
                q_indptr=0 if call.q_indptr is None else call.q_indptr.data_ptr(),
                data=data.data_ptr(),
                rope=0 if rope is None else rope.data_ptr(),
                scales=0 if scales is None else scales.data_ptr(),
                q=q,
                q_rope=q + launcher.rotary_offset if call.q_rope is None else call.q_rope.data_ptr(),
                q_scale=0 if call.q_scale is None else call.q_scale.data_ptr(),
                out=0 if call.out is None else call.out.data_ptr(),
                lse=0 if call.lse is None else call.lse.data_ptr(),
                scratch=memory,
                softmax_scale=call.softmax_scale,
                shapes=shapes,
            )
            if launcher.extended:
                argument = self._extended(argument, call)
            self.kernel.launch(self.blocks, stream, argument)
        finally:
            if borrowed:
                torch_private.free(borrowed)
