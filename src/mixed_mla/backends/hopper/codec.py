"""Launches the small kernels: csrc/append.cu, gather.cu and merge.cu."""

import struct
from itertools import chain

import torch
from torch import Tensor

from ...cache import KVCache, Pool
from ...facts import ALIGNMENT, misaligned
from ...formats import LATENT
from .. import address, cache_addresses
from . import driver, variants
from .arguments import TYPES, divisor

THREADS = 128
TOKENS_PER_BLOCK = THREADS // 32
CODEC = struct.Struct("6Q9q4i3I4x")
MERGE = struct.Struct("4Q3qi4x")


def load(kernel: str, pool: Pool) -> driver.Kernel:
    return driver.load(variants.codec(kernel, pool.format.name), pool.data.device, THREADS)


def _launch(kernel: str, cache: KVCache, slots: Tensor | None, latent: Tensor, rotary: Tensor) -> None:
    pool = cache._pool
    if reason := misaligned(pool.data, pool.rope):
        raise ValueError(f"The hopper back end cannot use this cache: {reason}.")
    tokens, size = len(latent), latent.dtype.itemsize
    argument = CODEC.pack(
        *cache_addresses(cache),
        address(slots),
        latent.data_ptr(),
        rotary.data_ptr(),
        *chain(*pool.part_strides),
        0 if slots is None else slots.stride(0) * slots.dtype.itemsize,
        latent.stride(0) * size,
        rotary.stride(0) * size,
        tokens,
        pool.slots,
        slots is not None and slots.dtype == torch.int64,
        TYPES[latent.dtype],
        *divisor(pool.page_size),
    )
    stream = driver.current_stream(pool.data.device)
    load(kernel, pool).launch(-(-tokens // TOKENS_PER_BLOCK), stream, argument)


def _aligned(values: Tensor) -> Tensor:
    if (values.data_ptr() | values.stride(0) * values.dtype.itemsize) % ALIGNMENT:
        return values.clone(memory_format=torch.contiguous_format)
    return values


def append(cache: KVCache, latent: Tensor, rotary: Tensor, slots: Tensor | None) -> None:
    _launch("append", cache, slots, _aligned(latent), _aligned(rotary))


def gather(cache: KVCache, slots: Tensor | None, out: Tensor) -> None:
    _launch("gather", cache, slots, out, out[:, LATENT:])


def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    kernel, stream = driver.load(variants.MERGE, out.device, THREADS), driver.current_stream(out.device)
    pointers = outs.data_ptr(), lses.data_ptr(), out.data_ptr(), lse.data_ptr()
    kernel.launch(len(out), stream, MERGE.pack(*pointers, *outs.shape, TYPES[out.dtype]))
