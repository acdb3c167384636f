"""Launches csrc/decode.cu."""

from functools import cache, lru_cache, partial

from ...data import torch_private
from ..contract import Call, Launch, Sizes, Spec
from ..cuda import driver
from . import arguments, scratch, variants
from .arguments import ARGUMENTS, SHAPES


class Launcher:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.gpu, self.sms = spec, spec.device.index, driver.sm_count(spec.device)
        self.of_spec = arguments.of_spec(spec)
        self.rotary_offset = spec.pool.widths.latent * spec.q_dtype.itemsize
        self.kernel, self.divide = cache(self._kernel), lru_cache(maxsize=1024)(self._divide)

    def _kernel(self, rows: int) -> tuple[driver.Kernel, scratch.Scratch]:
        spec = self.spec
        variant = variants.variant(spec.pool.format, spec.mode, rows)
        kernel = driver.load(variant, spec.device, variants.THREADS, variants.SHARED_BYTES)
        return kernel, scratch.sized(spec.device, rows, spec.pool.widths.latent)

    def _divide(self, requests: int, queries: int) -> tuple[driver.Kernel, scratch.Scratch, int, bytes]:
        grid = variants.plan(self.spec, requests, queries, self.sms)
        return *self.kernel(grid.rows), grid.workers * grid.crew, arguments.of_grid(grid, requests, queries)

    def _grid(self, sizes: Sizes) -> variants.Grid:
        return variants.plan(self.spec, sizes.requests, sizes.queries, self.sms)

    def summary(self, sizes: Sizes) -> str:
        spec, grid = self.spec, self._grid(sizes)
        return (
            f"{spec.pool.format.name}, addressing by {spec.mode}, tiles of {arguments.TILE} tokens by "
            f"{grid.rows} query rows; {grid.workers * grid.crew} blocks in crews of {grid.crew} "
            f"take {spec.shares}"
        )

    def scratch_bytes(self, sizes: Sizes) -> int:
        return scratch.sized(self.spec.device, self._grid(sizes).rows, self.spec.pool.widths.latent).bytes

    def warm_up(self, sizes: Sizes) -> None:
        for rows in (self._grid(sizes).rows,) if self.spec.q_len else variants.ROWS:
            self.kernel(rows)

    def bind(self, sizes: Sizes) -> Launch:
        kernel, memory, blocks, of_grid = self.divide(sizes.requests, sizes.queries)
        shapes = SHAPES.pack(
            OfSpec=self.of_spec,
            OfLayout=arguments.of_layout(sizes.layout),
            OfRows=arguments.of_rows(sizes),
            OfGrid=of_grid,
        )
        return partial(self._launch, kernel, memory, blocks, shapes)

    def _launch(
        self, kernel: driver.Kernel, memory: scratch.Scratch, blocks: int, shapes: bytes, call: Call
    ) -> None:
        (data, scales, rope), (indptr, indices, lengths) = call.cache.tensors, call.layout.tensors
        stream, q = torch_private.current_stream(self.gpu), call.q.data_ptr()
        counters, partials, borrowed = memory.take(stream)
        try:
            argument = ARGUMENTS.pack(
                indptr=0 if indptr is None else indptr.data_ptr(),
                lengths=0 if lengths is None else lengths.data_ptr(),
                indices=0 if indices is None else indices.data_ptr(),
                q_indptr=0 if call.q_indptr is None else call.q_indptr.data_ptr(),
                data=data.data_ptr(),
                rope=0 if rope is None else rope.data_ptr(),
                scales=0 if scales is None else scales.data_ptr(),
                q=q,
                q_rope=q + self.rotary_offset if call.q_rope is None else call.q_rope.data_ptr(),
                q_scale=0 if call.q_scale is None else call.q_scale.data_ptr(),
                out=0 if call.out is None else call.out.data_ptr(),
                lse=0 if call.lse is None else call.lse.data_ptr(),
                partials=partials,
                counters=counters,
                softmax_scale=call.softmax_scale,
                shapes=shapes,
            )
            kernel.launch(blocks, stream, argument)
        finally:
            if borrowed:
                torch_private.free(partials)
