"""Launches the small kernels: csrc/append.cu, gather.cu and merge.cu."""

from functools import partial

import torch
from torch import Tensor

from ...cache import KVCache, Pool
from ...data import torch_private
from ...data.facts import ALIGNMENT
from ...formats import Format, Widths
from ...formats.int6 import Graded
from ..contract import Transfer, cache_addresses
from . import driver, structs
from .jit import SOURCES, Variant

THREADS = 128
WARPS = THREADS // 32
RUN = 256  # the values that a warp takes at once: see codec.cuh
TYPES = {  # the enum in base.cuh
    torch.bfloat16: 0,
    torch.float16: 1,
    torch.float32: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 4,
}
CODEC = structs.read(SOURCES / "codec.cuh", "CodecArguments")
POOL = structs.read(SOURCES / "codec.cuh", "PoolStrides")
MERGE = structs.read(SOURCES / "merge.cu", "MergeArguments")


def defined(widths: Widths) -> dict[str, object]:
    return {"LATENT_WIDTH": widths.latent, "ROTARY_WIDTH": widths.rotary}


def variant(kernel: str, format: Format, arch: str) -> Variant:
    """The kernel follows the format's description, and knows no format by name."""
    defines = defined(format.parts) | {"THREADS": THREADS, "ELEMENT": format.element.name}
    if format.one_scale:
        defines["ONE_SCALE"] = 1
    if format.rotary:
        defines["ROTARY_ELEMENT"] = format.rotary.name
    if blocks := format.blocks:
        defines |= {"BLOCK": blocks.size, "SCALE": blocks.scale.name, "SCALES_APART": int(blocks.apart)}
        defines |= {"SCALE_OFFSET": blocks.offset, "LEAST_EXPONENT": blocks.least_exponent}
    if isinstance(blocks, Graded):
        defines["GRADED"] = 1
    return Variant(SOURCES, kernel, arch, tuple(defines.items()))


def merge_variant(arch: str) -> Variant:
    return Variant(SOURCES, "merge", arch, (("THREADS", THREADS),))


def _aligned(values: Tensor, size: int) -> tuple[Tensor, int, int]:
    """The rows, or a copy of them whose rows are aligned, with the address and the stride in bytes."""
    address, stride = values.data_ptr(), values.stride()[0] * size
    if (address | stride) % ALIGNMENT:
        values = values.new_empty(values.shape).copy_(values)
        return values, values.data_ptr(), values.shape[1] * size
    return values, address, stride


def build(name: str, pool: Pool, dtype: torch.dtype) -> Transfer:
    device, size, type = pool.data.device, dtype.itemsize, TYPES[dtype]
    kernel = driver.load(variant(name, pool.format, driver.architecture(device)), device, THREADS)
    data, rope, scales = map(structs.slot_strides, pool.part_strides)
    strides = POOL.pack(data=data, rope=rope, scales=scales, page_size=structs.divisor(pool.page_size))
    gpu, parts = device.index, pool.format.parts
    rotary_offset = parts.latent * size
    token_warps = -(-parts.latent // RUN) + (parts.rotary > 0) if name == "append" else 1

    def transfer(cache: KVCache, latent: Tensor, rotary: Tensor | None, slots: Tensor | None) -> None:
        (latent, latent_at, latent_stride), tokens = _aligned(latent, size), latent.shape[0]
        rotary_at, rotary_stride = latent_at + rotary_offset, latent_stride
        if rotary is not None:
            rotary, rotary_at, rotary_stride = _aligned(rotary, size)
        slot_bytes = 0 if slots is None else slots.dtype.itemsize
        data, rope, scales = cache_addresses(cache)
        argument = CODEC.pack(
            data=data,
            rope=rope,
            scales=scales,
            slots=0 if slots is None else slots.data_ptr(),
            latent=latent_at,
            rotary=rotary_at,
            slot_stride=0 if slots is None else slots.stride()[0] * slot_bytes,
            latent_stride=latent_stride,
            rotary_stride=rotary_stride,
            strides=strides,
            tokens=tokens,
            slot_count=pool.slots,
            wide_slots=slot_bytes == 8,
            type=type,
        )
        kernel.launch(-(-tokens * token_warps // WARPS), torch_private.current_stream(gpu), argument)

    return transfer


build_append, build_gather = partial(build, "append"), partial(build, "gather")


def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    device, (parts, rows, width) = out.device, outs.shape
    argument = MERGE.pack(
        outs=outs.data_ptr(),
        lses=lses.data_ptr(),
        out=out.data_ptr(),
        lse=lse.data_ptr(),
        parts=parts,
        rows=rows,
        width=width,
        type=TYPES[out.dtype],
    )
    kernel = driver.load(merge_variant(driver.architecture(device)), device, THREADS)
    kernel.launch(rows, torch_private.current_stream(device.index), argument)
