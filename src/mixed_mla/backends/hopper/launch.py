"""Launches csrc/decode.cu."""

import struct
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ...cache import KVCache
from ...formats import LATENT
from ...layouts import Layout
from ...spec import Spec
from .. import Launcher
from ..streams import PER_THREAD
from . import arguments, driver, scratch, variants


def load(shape: variants.Shape, device: torch.device) -> driver.Kernel:
    return driver.load(shape.variant, device, variants.THREADS, variants.SHARED_BYTES)


def build(spec: Spec) -> Launcher:
    device = spec.device
    grid = variants.plan(spec, driver.sm_count(device))
    kernel, partial_bytes = load(grid.shape, device), scratch.partial_bytes(device, grid.shape.rows)
    shapes = arguments.shapes(spec, grid)
    packing = struct.Struct(f"14Qf4x{len(shapes)}s")
    q_rotary_offset = LATENT * spec.q.dtype.itemsize
    (allocate, free), find_stream = driver.allocator(), driver.stream_finder(device)

    @lru_cache(maxsize=64)
    def on(stream: int, capture: int) -> tuple[Callable[[bytes], None], int, int]:
        kept = 0 if stream else scratch.kept_partials(device, partial_bytes)
        return kernel.bind(grid.blocks, stream), scratch.counters(device, stream, capture), kept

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
        (data, scales, rope), (indptr, indices, lengths) = cache._tensors, layout._tensors
        stream, query = find_stream(), q.data_ptr()
        capture = stream and driver.current_capture(stream)  # 0 is never captured
        start, counters, kept = on(stream, capture)
        if stream == PER_THREAD and not capture:
            counters, kept = scratch.of_thread(device, partial_bytes)
        partials = kept or allocate(partial_bytes, stream)
        try:
            argument = packing.pack(
                0 if indptr is None else indptr.data_ptr(),
                0 if lengths is None else lengths.data_ptr(),
                0 if indices is None else indices.data_ptr(),
                0 if q_indptr is None else q_indptr.data_ptr(),
                data.data_ptr(),
                0 if rope is None else rope.data_ptr(),
                0 if scales is None else scales.data_ptr(),
                query,
                query + q_rotary_offset if q_rope is None else q_rope.data_ptr(),
                0 if q_scale is None else q_scale.data_ptr(),
                out.data_ptr(),
                0 if lse is None else lse.data_ptr(),
                partials,
                counters,
                softmax_scale,
                shapes,
            )
            start(argument)
        finally:
            if not kept:
                free(partials)

    return Launcher(launch, partial_bytes + scratch.counter_bytes(device))
