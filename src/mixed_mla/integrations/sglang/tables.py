"""A step's page table and lengths, from SGLang's table of every request's slots.

It must be a copy: while a graph runs, SGLang's scheduler already rewrites its own table for the next step.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...layouts import Paged

BLOCKS = 8  # for each request. The grid is fixed, since the host may not know a length
ENTRIES = 1024  # that a block copies at once


# One compilation serves every batch: no size, and no address of a batch's tensors, is specialized.
@triton.jit(do_not_specialize=["rows", "seq_lens", "lengths", "table", "width", "ahead", "shard"])
def _fill(  # type: ignore[no-untyped-def]
    slots,
    rows,
    seq_lens,
    lengths,
    table,
    width,
    ahead,
    shard,
    ROW_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    SHARDS: tl.constexpr,
    BRANCHES: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
):
    request, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    known = tl.load(seq_lens + request // BRANCHES).to(tl.int32)
    # A shard has the positions `shard`, `shard + SHARDS` and so on, in slots that count every shard's tokens.
    length = (known + ahead - shard + SHARDS - 1) // SHARDS
    if block == 0:
        tl.store(lengths + request, length)
    row = slots + tl.load(rows + request // BRANCHES).to(tl.int64) * ROW_STRIDE
    pages = tl.minimum((length + PAGE - 1) // PAGE, width)
    skipped = request % BRANCHES * ((known % PAGE + DEPTH + PAGE - 1) // PAGE)  # earlier branches' pages
    first = block * ENTRIES
    while first < pages:
        page = first + tl.arange(0, ENTRIES)
        source = tl.where(page < known // PAGE, page, page + skipped)
        slot = tl.load(row + source * (PAGE * SHARDS), page < pages)
        tl.store(table + request * width + page, slot // (PAGE * SHARDS), page < pages)
        first += BLOCKS * ENTRIES


class Fork(NamedTuple):
    """The branches that a draft model follows, each of which we serve as a request.

    In SGLang's row they follow the request's full pages, one after another. Each has whole pages of its own,
    which hold a copy of the request's last tokens and then up to `depth` drafts.
    """

    branches: int = 1
    depth: int = 0


class Tables:
    """Makes layouts over `slots`, SGLang's `[rows, positions]`, for one shard of a cache."""

    def __init__(
        self, slots: torch.Tensor, page_size: int, shard: int = 0, shards: int = 1, fork: Fork | None = None
    ) -> None:
        self.slots, self.page_size, self.shard, self.shards = slots, page_size, shard, shards
        self.fork = fork or Fork()
        self.reserve(0)
        for rows in torch.int32, torch.int64:  # SGLang passes either, by path and release
            for lengths in torch.int32, torch.int64:
                self._fill(
                    self._empty(1, 1), slots.new_zeros(1, dtype=rows), slots.new_zeros(1, dtype=lengths), 0
                )

    def _empty(self, requests: int, longest: int) -> Paged:
        width = -(-min(longest, self.slots.shape[1]) // (self.page_size * self.shards))
        table = self.slots.new_empty(requests * self.fork.branches, max(width, 1), dtype=torch.int32)
        return Paged(table, table.new_empty(len(table)))

    def _fill(self, layout: Paged, rows: torch.Tensor, seq_lens: torch.Tensor, ahead: int) -> Paged:
        requests, width = layout.table.shape
        if requests:
            tensors = self.slots, rows.contiguous(), seq_lens.contiguous(), layout.lengths, layout.table
            fixed = self.slots.stride(0), self.page_size, self.shards, *self.fork, BLOCKS, ENTRIES
            _fill[requests, BLOCKS](*tensors, width, ahead, self.shard, *fixed)
        return layout

    def reserve(self, requests: int) -> None:
        """Allocates what the graphs of all batch sizes share."""
        self._reserved = self._empty(requests, self.slots.shape[1])
        self._by_size: dict[int, Paged] = {}

    def for_graph(self, batch: Any, ahead: int) -> Paged:
        """Always at the same addresses. A request has `ahead` more tokens than `batch.seq_lens` says."""
        if (size := batch.batch_size * self.fork.branches) not in self._by_size:
            _, table, lengths = self._reserved.tensors
            assert table is not None and lengths is not None and size <= len(table), "no table was reserved"
            self._by_size[size] = Paged(table[:size], lengths[:size])
        return self._fill(self._by_size[size], batch.req_pool_indices, batch.seq_lens, ahead)

    def for_one_step(self, batch: Any, ahead: int) -> Paged:
        """In new memory, for a batch of any size."""
        known = batch.seq_lens_cpu is not None and batch.batch_size
        longest = int(batch.seq_lens_cpu.max()) + ahead if known else self.slots.shape[1]
        return self._fill(
            self._empty(batch.batch_size, longest), batch.req_pool_indices, batch.seq_lens, ahead
        )
