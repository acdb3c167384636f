"""Launches csrc/decode.cu."""

import struct

import torch
from torch import Tensor

from ...cache import KVCache
from ...formats import LATENT
from ...layouts import Layout
from ...spec import Spec
from .. import Launcher
from . import arguments, driver, scratch, variants


def load(shape: variants.Shape, device: torch.device) -> driver.Kernel:
    return driver.load(shape.variant, device, variants.THREADS, variants.SHARED_BYTES)


def build(spec: Spec) -> Launcher:
    device = spec.device
    grid = variants.plan(spec, driver.sm_count(device))
    kernel, blocks, partial_bytes = load(grid.shape, device), grid.blocks, scratch.partial_bytes(grid)
    shapes = arguments.shapes(spec, grid)
    packing = struct.Struct(f"14Qf4x{len(shapes)}s")
    q_rotary_offset = LATENT * spec.q.dtype.itemsize
    allocate, free = driver.allocator()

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
        stream, query = driver.current_stream(device), q.data_ptr()
        counters, partials = scratch.counters(device, stream), allocate(partial_bytes, stream)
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
            kernel.launch(blocks, stream, argument)
        finally:
            free(partials)

    return Launcher(launch, partial_bytes + scratch.counter_bytes(device))
