"""Where each request's tokens are. Index tensors are int32 or int64, on the cache's device."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from .data.facts import INDEX_DTYPES, Facts, Raw, raw

# Every layout is three optional tensors, (indptr, indices, lengths). These are their names to the user.
ARGUMENTS = {
    "ragged": ("indptr", "", "lengths"),
    "paged": ("", "table", "lengths"),
    "page_list": ("indptr", "pages", "lengths"),
    "page_list_last": ("indptr", "pages", "last_page_lengths"),
    "sparse": ("", "indices", "lengths"),
}


@dataclass(frozen=True, eq=False)
class Addressing:
    """The checked, static facts of a layout. Equal layouts share one, so it hashes by identity."""

    kind: str  # a key of ARGUMENTS
    batch: int
    indptr: Facts | None
    indices: Facts | None
    lengths: Facts | None
    form: object  # the same for layouts that differ only in their batch, their lists' length or their strides

    @property
    def mode(self) -> str:
        """How a kernel finds tokens."""
        return {"ragged": "contiguous", "sparse": "slots"}.get(self.kind, "pages")

    @property
    def tensors(self) -> list[Facts]:
        return [facts for facts in (self.indptr, self.indices, self.lengths) if facts]


def check_indptr(indptr: Facts) -> int:
    """Returns the number of requests."""
    indptr.expect_dtype(INDEX_DTYPES)
    if indptr.ndim != 1 or indptr.shape[0] < 1:
        raise indptr.wrong_shape("[batch + 1]")
    indptr.expect_at_most(indptr.shape[0], "entries")
    return indptr.shape[0] - 1


@cache
def _form(*facts: object) -> object:
    """One object for equal facts, since its identity is quicker to hash."""
    return object()


@lru_cache(maxsize=1024)
def _describe(kind: str, *tensors: Raw) -> Addressing:
    indptr, indices, lengths = (
        (Facts.required if name and (position < 2 or kind == "paged") else Facts.optional)(name, facts)
        for position, (name, facts) in enumerate(zip(ARGUMENTS[kind], tensors, strict=True))
    )
    given = [facts for facts in (indptr, indices, lengths) if facts]
    if indices:
        axes, expected = {
            "paged": ((2,), "[batch, max_pages]"),
            "sparse": ((2, 3), "[batch, q_len, k] or [batch, k]"),
        }.get(kind, ((1,), "one axis"))
        if indices.ndim not in axes:
            raise indices.wrong_shape(expected)
        indices.expect_at_most(indices.shape[-1], "entries in a row")
    batch = check_indptr(indptr) if indptr else given[0].shape[0]
    for facts in given:
        facts.expect_dtype(INDEX_DTYPES)
        facts.expect_beside(given[0])
    per_query = given[0].shape[:-1] if kind == "sparse" else None
    if lengths and lengths.shape not in ((batch,), per_query):
        raise lengths.wrong_shape(f"({batch},), one for each request of {given[0].name}")
    form = _form(kind, given[0].device, indices and (indices.dtype, indices.shape[1:-1]))
    return Addressing(kind, batch, indptr, indices, lengths, form)


class Layout:
    """The tensors' values are read at each call, so they may change. Their shapes and strides may not."""

    def __init__(
        self, kind: str, indptr: Tensor | None, indices: Tensor | None, lengths: Tensor | None
    ) -> None:
        self._kind = kind
        self._tensors = indptr, indices, lengths
        if not torch.compiler.is_compiling():  # compiled code is checked when it runs
            self._addressing = self._describe()

    def _describe(self) -> Addressing:
        return _describe(self._kind, *map(raw, ARGUMENTS[self._kind], self._tensors))

    _addressing = cached_property(_describe)

    @property
    def kind(self) -> str:
        """Its class, such as "page_list". One with `last_page_lengths` is "page_list_last"."""
        return self._kind

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Any layout as three: its `indptr`, its pages or slots, and its lengths of either sort."""
        return self._tensors

    @property
    def lengths(self) -> Tensor | None:
        return self._argument("lengths")

    def _argument(self, name: str) -> Any:
        return dict(zip(ARGUMENTS[self._kind], self._tensors, strict=True)).get(name)

    def __getstate__(self) -> dict[str, object]:
        """A copy's tensors may have another device or address, so it describes them afresh."""
        return {name: value for name, value in vars(self).items() if name != "_addressing"}

    def __repr__(self) -> str:
        shapes = ", ".join(f"{facts.name}={list(facts.shape)}" for facts in self._addressing.tensors)
        return f"{type(self).__name__}({shapes})"


class Ragged(Layout):
    """Request `b` owns slots from `indptr[b]` up to `indptr[b + 1]`, or the first `lengths[b]` of them."""

    def __init__(self, indptr: Tensor, lengths: Tensor | None = None) -> None:
        super().__init__("ragged", indptr, None, lengths)

    @property
    def indptr(self) -> Tensor:
        return self._argument("indptr")


class Paged(Layout):
    """Request `b` has `lengths[b]` tokens in the pages `table[b]`. Later entries are not used."""

    def __init__(self, table: Tensor, lengths: Tensor) -> None:
        super().__init__("paged", None, table, lengths)

    @property
    def table(self) -> Tensor:
        return self._argument("table")


class PageList(Layout):
    """Request `b` owns `pages[indptr[b] : indptr[b + 1]]`.

    Give the tokens in each request's last page, or each request's whole length. With neither, pages are full.
    """

    def __init__(
        self,
        indptr: Tensor,
        pages: Tensor,
        last_page_lengths: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> None:
        if last_page_lengths is None:
            super().__init__("page_list", indptr, pages, lengths)
        elif lengths is None:
            super().__init__("page_list_last", indptr, pages, last_page_lengths)
        else:
            raise ValueError("Both last_page_lengths and lengths were given; expected one of them at most.")

    @property
    def indptr(self) -> Tensor:
        return self._argument("indptr")

    @property
    def pages(self) -> Tensor:
        return self._argument("pages")

    @property
    def last_page_lengths(self) -> Tensor | None:
        return self._argument("last_page_lengths")


class Sparse(Layout):
    """Query `i` of request `b` sees the slots `indices[b, i]`, of which -1 is no token.

    `lengths`, `[batch]` or `[batch, q_len]`, cuts each list short. The lists say all that is visible, so a
    causal mask hides nothing more.
    """

    def __init__(self, indices: Tensor, lengths: Tensor | None = None) -> None:
        super().__init__("sparse", None, indices, lengths)

    @property
    def indices(self) -> Tensor:
        return self._argument("indices")


torch.serialization.add_safe_globals([Layout, Ragged, Paged, PageList, Sparse])


def addressing_of(layout: Layout) -> Addressing:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is a {type(layout).__name__}; expected Ragged, Paged, PageList or Sparse.")
    return layout._addressing
