"""The structs that the kernels take, as csrc/base.cuh and csrc/arguments.cuh declare them."""

import ctypes
from ctypes import c_int32, c_int64, c_uint32

import torch

from ...cache import Pool
from ...facts import Facts
from ...formats import MX_SCALES
from ...spec import Spec
from .variants import Grid

TILE, SCALE_ROW_BYTES = 64, 48
STRETCH = 1 << 15  # tokens: a sum over so many drifts by 2e-4, and a new one costs under 1% of their time
TYPES = {
    torch.bfloat16: 0,
    torch.float16: 1,
    torch.float32: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 4,
}


def divisor(value: int) -> tuple[int, int, int]:
    """`x * factor >> shift` is `x // value` for every x below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


class IndexTensor(ctypes.Structure):
    _fields_ = (("strides", c_int64 * 3), ("wide", c_int32), ("given", c_int32))


class Shapes(ctypes.Structure):
    _fields_ = (
        *((name, IndexTensor) for name in ("indptr", "lengths", "indices", "q_indptr")),
        *((name, c_int64 * 2) for name in ("data", "rope", "scales")),
        *((name, c_int64 * 3) for name in ("q", "q_rope", "out")),
        ("scales_extent", c_int64),
        *((name, c_int32) for name in ("requests", "q_len", "queries", "slots", "pages", "list_length")),
        *((name, c_int32) for name in ("last_page", "in_bulk", "rope_apart", "causal", "invariant")),
        *((name, c_int32) for name in ("q_type", "out_type", "each", "stretch")),
        *(
            (name, c_uint32 * 3)
            for name in ("team", "teams", "workers", "crew", "heads", "page_size", "lists")
        ),
    )


def _index(facts: Facts | None, as_list: bool = False) -> IndexTensor:
    """A list's last axis takes the last stride; other tensors' axes take the first ones."""
    if facts is None:
        return IndexTensor()
    strides = (*facts.strides[:-1], 0, 0)[:2] + facts.strides[-1:] if as_list else facts.strides
    return IndexTensor(strides, facts.dtype == torch.int64, True)


def _in_bulk(pool: Pool, mode: str) -> bool:
    """Whether a whole tile of MXFP4 is one run of bytes, and its scales another that fits their buffer."""
    strides = [pool.strides(facts) for facts in pool.token_tensors]
    unbroken = pool.page_size % TILE == 0 if mode == "PAGES" else pool.unbroken
    dense = pool.rope is None and strides[0][1] == pool.format.token_bytes
    return unbroken and dense and MX_SCALES <= strides[-1][1] <= SCALE_ROW_BYTES


def shapes(spec: Spec, grid: Grid) -> bytes:
    pool, layout = spec.pool, spec.layout
    data, rope, scales = pool.part_strides
    return bytes(
        Shapes(
            indptr=_index(layout.indptr),
            lengths=_index(layout.lengths),
            indices=_index(layout.indices, as_list=True),
            q_indptr=_index(spec.q_indptr),
            data=data,
            rope=rope,
            scales=scales,
            q=spec.row_strides(spec.q),
            q_rope=spec.row_strides(spec.q_rope or spec.q),
            out=spec.row_strides(spec.out),
            scales_extent=pool.scales.extent if pool.scales else 0,
            requests=grid.requests,
            q_len=0 if spec.q_indptr else spec.q_len,
            queries=spec.queries,
            slots=pool.slots,
            pages=pool.slots // pool.page_size,
            list_length=layout.indices.shape[-1] if layout.indices else 0,
            last_page=layout.kind == "page_list_last",
            in_bulk=_in_bulk(pool, grid.shape.mode),
            rope_apart=pool.rope is not None,
            causal=spec.causal and layout.kind != "sparse",
            invariant=spec.batch_invariant,
            q_type=TYPES[spec.q.dtype],
            out_type=TYPES[spec.out.dtype],
            team=divisor(grid.team),
            each=grid.each,
            stretch=STRETCH,
            teams=divisor(grid.teams),
            workers=divisor(grid.workers),
            crew=divisor(grid.crew),
            heads=divisor(spec.heads),
            page_size=divisor(pool.page_size),
            lists=divisor(max(spec.q_len, 1)),
        )
    )
