"""Fills the structs of csrc/arguments.cuh, each from what decides it."""

from functools import lru_cache, partial

import torch

from ...cache import KVCache, Pool
from ...data.facts import Facts
from ...layouts import Addressing, Layout
from ..contract import RowStrides, Sizes, Spec, address
from ..cuda import structs
from ..cuda.codec import TYPES
from ..cuda.structs import divisor, slot_strides
from .variants import SOURCES, Grid, Plan

TILE = 64
STRETCH = 1 << 15  # tokens: a sum over so many drifts by 2e-4, and a new one costs under 1% of their time

_read = partial(structs.read, SOURCES / "arguments.cuh")
ARGUMENTS, SHAPES, INDEX_TENSOR, ROW_STRIDES = map(
    _read, ("Arguments", "Shapes", "IndexTensor", "RowStrides")
)
OF_SPEC, OF_LAYOUT, OF_ROWS, OF_GRID, GRID = map(_read, ("OfSpec", "OfLayout", "OfRows", "OfGrid", "Grid"))
SCRATCH, EXTENDED, OPTIONS, MASK_STRIDES = map(_read, ("Scratch", "Extended", "Options", "MaskStrides"))
ABSENT = bytes(INDEX_TENSOR.size)


def _in_bulk(pool: Pool, mode: str) -> bool:
    """Whether a whole tile is one run of bytes, and its scales another that fits their buffer."""
    (_, token), _, (_, scales) = pool.part_strides
    unbroken = pool.page_size % TILE == 0 if mode == "pages" else pool.unbroken
    dense = pool.rope is None and token == pool.format.token_bytes
    least = pool.format.scale_bytes if pool.format.scales_apart else 0
    return unbroken and dense and least <= scales <= (least + 31) // 16 * 16  # SCALE_ROW_BYTES


def of_spec(spec: Spec) -> bytes:
    pool = spec.pool
    data, rope, scales = map(slot_strides, pool.part_strides)
    return OF_SPEC.pack(
        data=data,
        rope=rope,
        scales=scales,
        scales_extent=pool.scales.extent if pool.scales else 0,
        q_len=spec.q_len,
        slots=pool.slots,
        pages=pool.slots // pool.page_size,
        last_page=spec.kind == "page_list_last",
        in_bulk=_in_bulk(pool, spec.mode),
        rope_apart=pool.rope is not None,
        causal=spec.masks or "mask" in spec.options,
        q_type=TYPES[spec.q_dtype],
        out_type=TYPES[spec.out_dtype],
        stretch=STRETCH,
        heads=divisor(spec.heads),
        page_size=divisor(pool.page_size),
        lists=divisor(spec.q_len or 1),
    )


@lru_cache(maxsize=1024)
def _strided(outer: tuple[int, ...], step: int, dtype: torch.dtype) -> bytes:
    first, second, *_ = *outer, 0, 0
    return INDEX_TENSOR.pack(outer=first, inner=second, step=step, wide=dtype == torch.int64, given=True)


def _index(facts: Facts | None) -> bytes:
    return _strided(facts.strides, 0, facts.dtype) if facts else ABSENT


def of_layout(layout: Addressing) -> bytes:
    indices = layout.indices
    return OF_LAYOUT.pack(
        indptr=_index(layout.indptr),
        lengths=_index(layout.lengths),
        indices=_strided(indices.strides[:-1], indices.strides[-1], indices.dtype) if indices else ABSENT,
        list_length=indices.shape[-1] if indices else 0,
    )


@lru_cache(maxsize=1024)
def _rows(strides: RowStrides) -> bytes:
    request, query, head = strides
    return ROW_STRIDES.pack(request=request, query=query, head=head)


def of_rows(sizes: Sizes) -> bytes:
    return OF_ROWS.pack(
        q_indptr=_index(sizes.q_indptr), q=_rows(sizes.q), q_rope=_rows(sizes.q_rope), out=_rows(sizes.out)
    )


def of_source(cache: KVCache, layout: Layout, shapes: bytes) -> bytes:
    """The `Arguments` of a second cache, of which the kernel reads only where the tokens are."""
    (data, scales, rope), (indptr, indices, lengths) = (
        map(address, cache._planes),
        map(address, layout.tensors),
    )
    return ARGUMENTS.pack(
        indptr=indptr, lengths=lengths, indices=indices, data=data, rope=rope, scales=scales, shapes=shapes,
        q_indptr=0, q=0, q_rope=0, q_scale=0, out=0, lse=0, scratch=b"", softmax_scale=0,
    )  # fmt: skip


def _grid(grid: Grid, requests: int) -> bytes:
    return GRID.pack(
        each=grid.each,
        team=divisor(grid.team),
        teams=divisor(-(-requests // grid.each)),
        workers=divisor(grid.workers),
        crew=divisor(grid.crew),
    )


def of_grid(plan: Plan, requests: int, queries: int) -> bytes:
    grid = _grid(plan.grid, requests)
    narrow = grid if plan.narrow is plan.grid else _grid(plan.narrow, requests)
    return OF_GRID.pack(requests=requests, queries=queries, grid=grid, narrow=narrow)
