"""Random problems and the error measure, for our tests and for yours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from . import api, formats, reference
from .cache import KVCache
from .data.facts import either
from .data.host import locate, read
from .layouts import Layout, Paged, PageList, Ragged, Sparse

__all__ = ["TOLERANCE", "Problem", "make_problem", "relative_error"]

TOLERANCE = 5e-3  # on each request's relative_error
LAYOUTS = ("ragged", "paged", "page_list", "sparse")
GARBAGE = 2_147_480_000  # in table entries that must not be read
CHUNK = 1 << 16  # tokens drawn at once
BLOCK = 32  # values that are drawn at one size


def relative_error(got: Tensor, want: Tensor) -> float:
    """`|got - want| / |want|` in the L2 norm. NaN, or missing an answer of zero, is an infinite error."""
    distance = (got.double() - want.double()).norm()
    error = torch.where(distance == 0, 0, distance / want.double().norm())
    return error.nan_to_num(torch.inf, torch.inf).item()


@dataclass
class Problem:
    """The arguments of a decode call, and the slots that its layout was made from."""

    q: Tensor
    cache: KVCache
    layout: Layout
    softmax_scale: float
    causal: bool
    q_indptr: Tensor | None
    slots: list[Tensor]  # each request's, in order; under Sparse, each query's
    sinks: Tensor | None = None
    mask: Tensor | None = None
    extra: "Problem | None" = None  # its cache and layout are the second; it has as many entries of `slots`
    q_scale: Tensor | None = None  # where q is in fp8

    def decode(self, **options: Any) -> Any:
        """`mixed_mla.decode` of this problem, with any further keywords."""
        options = {"softmax_scale": self.softmax_scale, "causal": self.causal, **options}
        extra = self.extra and (self.extra.cache, self.extra.layout)
        options = {"sinks": self.sinks, "mask": self.mask, "extra": extra, "q_scale": self.q_scale, **options}
        return api.decode(self.q, self.cache, self.layout, q_indptr=self.q_indptr, **options)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        """q, out or lse as one `[q_len, heads, ...]` for each entry of `slots`."""
        if self.q_indptr is not None:
            return [rows[begin:end] for begin, end in pairwise(self.q_indptr.tolist())]
        if self.q.ndim == 3:
            return rows[:, None].unbind()
        return (rows.flatten(0, 1)[:, None] if isinstance(self.layout, Sparse) else rows).unbind()

    def expected(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The float64 `(out, lse)` for each entry of `slots`."""
        attend = partial(reference.attend, softmax_scale=self.softmax_scale, latent=self.cache.latent)
        queries = self.q if self.q_scale is None else self.q.double() * self.q_scale.double()
        for b, (q, slots) in enumerate(zip(self.split(queries), self.slots, strict=True)):
            keys, mask = read(self.cache, slots, torch.float64), None if self.mask is None else self.mask[b]
            result = attend(q, keys, causal=self.causal, sinks=self.sinks, mask=mask)
            if self.extra:
                keys = read(self.extra.cache, self.extra.slots[b], torch.float64)
                result = reference.joined(result, attend(q, keys, causal=False))
            yield result

    def error(self, out: Tensor) -> float:
        """The worst request's relative error."""
        pairs = zip(self.split(out), self.expected(), strict=True)
        return max((relative_error(got, want) for got, (want, _) in pairs), default=0.0)


def _place(
    kind: str, lengths: Sequence[int], page_size: int, q_len: int, random: torch.Generator
) -> tuple[list[Tensor], list[Tensor], int]:
    """The layout's arguments, the slots, and the pages in the cache. Page 0 and the last stay unused."""
    sizes = torch.tensor(lengths, dtype=torch.int64)
    if kind == "ragged":
        indptr = list(accumulate(lengths, initial=0))
        return [torch.tensor(indptr)], [torch.arange(*span) for span in pairwise(indptr)], indptr[-1] + 1
    counts = (sizes + page_size - 1) // page_size
    order = torch.randperm(int(counts.sum()), generator=random) + 1
    pages = order.split(counts.tolist()) if lengths else ()
    offsets = torch.arange(page_size)
    slots = [
        (own[:, None] * page_size + offsets).flatten()[:n] for own, n in zip(pages, lengths, strict=True)
    ]
    if kind == "page_list":
        indptr = list(accumulate(counts.tolist(), initial=0))
        return [torch.tensor(indptr), order, (sizes - 1) % page_size + 1], slots, len(order) + 2
    if kind == "paged":
        table = torch.full((len(lengths), max(counts.tolist(), default=0) + 1), GARBAGE)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        return [table, sizes], slots, len(order) + 2
    indices = torch.full((len(lengths), q_len, max(lengths, default=0)), -1)
    for rows, own in zip(indices, slots, strict=True):
        for row in rows:
            row[torch.randperm(len(row), generator=random)[: len(own)]] = own
    return [indices], [row[row >= 0] for row in indices.flatten(0, 1)], len(order) + 2


def make_problem(
    format: str,
    lengths: Sequence[int],
    *,
    heads: int = 16,
    q_len: int | Sequence[int] | None = None,
    layout: str = "ragged",
    page_size: int = 64,
    causal: bool = True,
    score_std: float = 1.0,
    magnitude: float = 1.0,
    index_dtype: torch.dtype = torch.int32,
    device: torch.device | str = "cpu",
    seed: int = 0,
    latent: int = formats.LATENT,
    rotary: int | None = None,
) -> Problem:
    """Random inputs, in which pages are shuffled and all unused memory holds NaN or garbage.

    Args:
        lengths: the tokens of each request.
        q_len: None for a q of 3 axes, a number for one of 4, or a number for each request for a packed one.
        layout: "ragged", "paged", "page_list" or "sparse". Sparse lists are padded with holes at random.
        score_std: about the standard deviation of the scaled scores.
        magnitude: about that of the cached values. Blocks of 32 differ by up to 8 times.
        latent, rotary: as in `KVCache.empty`.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; expected {either(LAYOUTS)}.")
    encoding, device = formats.find(format), torch.device(device)
    page_size = 1 if layout == "ragged" else page_size
    uniform = q_len if isinstance(q_len, int) else 1
    arguments, slots, pages = _place(layout, lengths, page_size, uniform, torch.Generator().manual_seed(seed))
    kind: Any = {"ragged": Ragged, "paged": Paged, "page_list": PageList, "sparse": Sparse}[layout]

    random = torch.Generator(device).manual_seed(seed)
    scale = 0.037 * magnitude if encoding.one_scale else None
    cache = KVCache.empty(pages, page_size, format, scale=scale, device=device, latent=latent, rotary=rotary)
    width, (data, scales, _) = cache._pool.widths.total, cache._planes
    used = torch.cat([torch.empty(0, dtype=torch.int64), *slots[:: uniform if layout == "sparse" else 1]])
    for chunk in used.to(device).split(CHUNK):
        blocks = torch.randn(len(chunk), width // BLOCK, BLOCK, generator=random, device=device)
        blocks *= magnitude * 2 ** (
            3 * torch.rand(len(chunk), width // BLOCK, 1, generator=random, device=device) - 2
        )
        api.append(cache, blocks.flatten(1), chunk, backend="cpu" if device.type == "cpu" else None)
    unused = torch.ones(pages * page_size, dtype=torch.bool).index_fill_(0, used, False).nonzero()[:, 0]
    where = locate(data, unused.to(device))
    data.view(torch.uint8)[where] = 0xFF
    if encoding.element.dtype == torch.float8_e4m3fnuz:
        data.view(torch.uint8)[..., : cache._pool.format.coded][where] = 0x80
    if scales is not None and encoding.scales_apart:
        scales[where] = 0xFF
        scales = scales[:, 0] if layout == "ragged" else scales
    if layout == "ragged":
        cache = KVCache(data[:, 0], format, scales=scales, latent=latent)

    q_indptr, leading = None, (len(lengths),) if q_len is None else (len(lengths), uniform)
    if isinstance(q_len, Sequence):
        q_indptr = torch.tensor(list(accumulate(q_len, initial=0)), dtype=index_dtype, device=device)
        leading = (sum(q_len),)
    q = torch.randn(*leading, heads, width, generator=random, device=device).to(encoding.queries[0])
    placed = kind(*(tensor.to(device, index_dtype) for tensor in arguments))
    softmax_scale = score_std / (magnitude * width**0.5)
    return Problem(q, cache, placed, softmax_scale, causal, q_indptr, [own.to(device) for own in slots])
