"""Layouts and caches read on the host, for the CPU back end, `validate` and the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import torch
from torch import Tensor

from ..cache import KVCache, Pool
from ..layouts import Layout
from .facts import MAX_LENGTH


class BadValue(ValueError):
    """A value in a layout, or in q_indptr, that points outside its tensor."""


@dataclass
class Request:
    """Some queries and the tokens that they share. Under Sparse, each query is a request of its own."""

    number: int
    rows: tuple[int | slice | None, ...]  # picks [q_len, heads, ...] out of q, out or lse
    pool: Pool
    device: torch.device  # the layout's
    kind: str
    first: int  # the first slot, where `indices` is None
    indices: Tensor | None
    length: int
    fault: str | None

    def slots(self, begin: int, end: int) -> Tensor:
        """The slots of the tokens from `begin` up to `end`, less Sparse's holes. Raises BadValue."""
        if self.fault:
            raise BadValue(f"Request {self.number}: {self.fault}.")
        tokens = torch.arange(begin, min(end, self.length), device=self.device)
        if self.indices is None:
            return tokens + self.first
        size, unit = (1, "slot") if self.kind == "sparse" else (self.pool.page_size, "page")
        ids, count = self.indices[tokens // size].long(), self.pool.slots // size
        bad = (ids < (-1 if self.kind == "sparse" else 0)) | (ids >= count)
        if bad.any():
            value, position = ids[bad][0].item(), tokens[bad][0].item() // size
            raise BadValue(
                f"Request {self.number}: {unit} {value}, at position {position} of its list, "
                f"is outside the cache's {count} {unit}s."
            )
        return (ids * size + tokens % size)[ids >= 0]

    def chunks(self, size: int) -> Iterator[tuple[int, Tensor]]:
        """(first token, slots) for each run of `size` tokens. An empty request has one empty run."""
        for begin in range(0, max(self.length, 1), size):
            yield begin, self.slots(begin, begin + size)


def _outside(name: str, begin: int, end: int, count: int, unit: str) -> str | None:
    if 0 <= begin <= end <= count:
        return None
    return f"{name} runs from {begin} to {end}; expected a rising range within the {count} {unit}"


def _too_long(name: str, length: int, room: int) -> str | None:
    room = min(room, MAX_LENGTH)
    return None if 0 <= length <= room else f"{name} is {length}; expected 0 to {room}"


def _sparse(q: Tensor, pool: Pool, indices: Tensor, lengths: Tensor | None) -> Iterator[Request]:
    indices = indices if indices.ndim == 3 else indices[:, None]
    batch, q_len, k = indices.shape
    given = None if lengths is None else (lengths if lengths.ndim == 2 else lengths[:, None]).tolist()
    for b, i in product(range(batch), range(q_len)):
        length = k if given is None else given[b][i % len(given[b])]
        rows = (b, slice(i, i + 1)) if q.ndim == 4 else (b, None)
        fault = _too_long("its length", length, k)
        yield Request(b, rows, pool, indices.device, "sparse", 0, indices[b, i], length, fault)


def requests(q: Tensor, q_indptr: Tensor | None, cache: KVCache, layout: Layout) -> Iterator[Request]:
    """A request whose range in `q_indptr` is bad has a fault and no rows."""
    pool, kind, (indptr, indices, lengths) = cache._pool, layout.kind, layout.tensors
    if kind == "sparse" and indices is not None:
        yield from _sparse(q, pool, indices, lengths)
        return
    device = layout._addressing.tensors[0].device
    spans = [] if indptr is None else list(pairwise(indptr.tolist()))
    queries = None if q_indptr is None else list(pairwise(q_indptr.tolist()))
    given = None if lengths is None else lengths.tolist()
    for b in range(layout._addressing.batch):
        begin, end = spans[b] if spans else (0, 0)
        if indices is None:
            own, room, fault = None, end - begin, _outside("indptr", begin, end, pool.slots, "slots")
        else:
            fault = _outside("indptr", begin, end, len(indices), "entries of pages")
            own = indices[b] if kind == "paged" else indices[:0] if fault else indices[begin:end]
            room = len(own) * pool.page_size
        length = room if given is None else given[b]
        if kind == "page_list_last":
            fault = fault or (_too_long("its last page's length", length, pool.page_size) if room else None)
            length = room and room - pool.page_size + length
        fault = fault or _too_long("its length", length, room)
        rows: tuple[int | slice | None, ...] = (b,) if q.ndim == 4 else (b, None)
        if queries:
            bad_rows = _outside("q_indptr", *queries[b], len(q), "queries")
            rows, fault = (slice(0) if bad_rows else slice(*queries[b]),), bad_rows or fault
        yield Request(b, rows, pool, device, kind, begin, own, length, fault)


def locate(tensor: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """The index of `slots` in a tensor of 2 or 3 axes."""
    return (slots,) if tensor.ndim == 2 else (slots // tensor.shape[1], slots % tensor.shape[1])


def _rows(tensor: Tensor, slots: Tensor) -> Tensor:
    data = tensor.view(torch.uint8)
    if data.ndim == 3 and (data.shape[1] == 1 or data.stride(0) == data.shape[1] * data.stride(1)):
        data = data.flatten(0, 1)
    return data.index_select(0, slots) if data.ndim == 2 else data[locate(data, slots)]


def stored(cache: KVCache, slots: Tensor) -> tuple[Tensor, Tensor | None]:
    """The bytes of the tokens in `slots`, which must be valid, and their scales."""
    format, (data, scales, rope) = cache._pool.format, cache._planes
    tokens = _rows(data, slots)
    if rope is not None and rope.numel():
        tokens = torch.cat([tokens, _rows(rope, slots)], 1)
    if scales is not None and format.scales_apart:
        scales = _rows(scales, slots)[:, : format.scale_bytes]
    return tokens, scales


def read(cache: KVCache, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Those tokens as `[tokens, width]` of float32 or float64."""
    return cache._pool.format.decode(*stored(cache, slots), dtype)
