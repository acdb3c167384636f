"""What the runtime and a back end tell each other.

A `Call` is a decode's arguments. Its `Spec` is what stays the same from step to step in an engine, and a back
end builds one `Launcher` for it. Its `Sizes` follow the batch, and binding those to a launcher is cheap.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..cache import KVCache, Pool
from ..data.facts import Facts, either
from ..formats import Format, Widths
from ..layouts import Layout

Extra = tuple[KVCache, Layout]
LARGEST_SINK = 1e38  # a larger one counts as this, since an LSE of +inf would tell `merge` of an empty part


@dataclass(slots=True)
class Call:
    """The arguments of `decode` but `new`. Each tensor and flag is an option, which a back end must list.

    A new one goes last but for `out` and `lse`, since the operators of torch.compile take them in this order.
    """

    q: Tensor  # as wide as a token, or its latent part beside q_rope
    q_rope: Tensor | None
    q_indptr: Tensor | None
    q_scale: Tensor | None
    cache: KVCache
    layout: Layout
    softmax_scale: float
    causal: bool
    batch_invariant: bool
    backend: str | None
    return_lse: bool
    sinks: Tensor | None = None
    mask: Tensor | None = None
    extra: Extra | None = None  # runtime/joined.py makes two calls of this one, unless the back end `joins`
    lse_without_sinks: bool = False  # runtime/drained.py serves it for a back end that does not
    out: Tensor | None = None  # a launch finds one here, and fills it
    lse: Tensor | None = None  # likewise, under return_lse


@dataclass(frozen=True, eq=False)
class Spec:
    """The checked facts of a call that no batch size, list's length or outer stride changes."""

    pool: Pool
    kind: str  # the layout's
    mode: str  # how tokens are found: "contiguous", "pages" or "slots"
    index_dtype: torch.dtype | None  # of the pages or slots
    heads: int
    q_len: int  # queries in each request, or 0 if q is packed
    q_dtype: torch.dtype
    out_dtype: torch.dtype
    options: frozenset[str]  # the fields of `Call` that are given or true, but for q and out
    unaligned: tuple[Facts, ...]  # those of q, q_rope and out that a kernel's widest accesses cannot reach
    extra: "Spec | None" = None  # that of the same queries over the second cache

    @property
    def device(self) -> torch.device:
        return self.pool.data.device

    @property
    def masks(self) -> bool:
        """Whether a causal mask hides anything. Sparse's lists say all that is visible."""
        return "causal" in self.options and "mask" not in self.options and self.mode != "slots"

    @property
    def shares(self) -> str:
        """How the tokens are divided, in words."""
        invariant = "batch_invariant" in self.options
        return "pieces of a size that only the length decides" if invariant else "equal shares of the tokens"


RowStrides = tuple[int, int, int]  # bytes from request to request, query to query and head to head


class Sizes(NamedTuple):
    """The rest of a call's checked facts, but for its layout's, which a launch finds in the `Call`."""

    requests: int  # under Sparse, each query is one. An empty call is planned as one, and never launched
    queries: int  # in all requests together
    q: RowStrides
    q_rope: RowStrides
    out: RowStrides
    q_indptr: Facts | None
    mask: tuple[int, ...] = (0, 0, 0)  # bytes from request to request, query to query and token to token


Launch = Callable[[Call], None]


class Launcher(Protocol):
    def bind(self, sizes: Sizes) -> Launch:
        """It runs at each new batch size, so it must cost microseconds."""

    def scratch_bytes(self, sizes: Sizes) -> int:
        """Device memory that a call takes beside its results."""

    def summary(self, sizes: Sizes) -> str:
        """The configuration that `bind` would choose. Compiles nothing."""

    def warm_up(self, sizes: Sizes) -> None:
        """Compiles all that the spec needs, at any sizes."""


# (cache, values, rotary, slots): `[tokens, width]`, or the latent part beside `[tokens, rotary]`, into or out
# of `[tokens]` slots, or with None every slot in order. Rows that are written are contiguous and whole, and a
# rotary part is never empty.
Transfer = Callable[[KVCache, Tensor, Tensor | None, Tensor | None], None]


@dataclass(frozen=True)
class Serves:
    """All that a back end implements, by name. Whatever it does not list is declined for it."""

    formats: tuple[str, ...]
    widths: tuple[Widths, ...] | None  # None for any
    layouts: tuple[str, ...]  # their kinds
    queries: tuple[torch.dtype, ...]
    options: tuple[str, ...]
    largest_scale: dict[str, float] = field(default_factory=dict)  # by format, where a larger one gives NaN
    joins: tuple[str, ...] = ()  # the modes in which one launch takes `extra`, if that is of the same format

    def joins_extra(self, spec: Spec) -> bool:
        far = spec.extra
        alike = far is not None and (far.pool.format, far.mode) == (spec.pool.format, spec.mode)
        return alike and spec.mode in self.joins and not spec.unaligned

    def lacks_format(self, format: Format) -> str | None:
        if format.name not in self.formats:
            return f"it does not implement format {format.name!r}"
        if self.widths is not None and format.widths not in self.widths:
            return "it does not implement tokens of {} latent and {} rotary values".format(*format.widths)
        return None

    def lacks(self, spec: Spec) -> str | None:
        missing = sorted(spec.options.difference(self.options))
        missing += [] if spec.kind in self.layouts else [f"layout {spec.kind!r}"]
        missing += [] if spec.q_dtype in self.queries else [f"a q of {spec.q_dtype}"]
        reason = f"it does not implement {either(missing)}" if missing else None
        return self.lacks_format(spec.pool.format) or reason


class Backend(Protocol):
    """Arguments reach it checked and within `SERVES`, with their device the current one. No call is empty."""

    SERVES: Serves

    def unavailable(self, device: torch.device) -> str | None:
        """Why nothing can run on this device, or None."""

    def declines(self, pool: Pool, spec: Spec | None) -> str | None:
        """Why it cannot use this cache, or run this decode, for a reason that `SERVES` does not show."""

    def build(self, spec: Spec) -> Launcher:
        """Compiles nothing."""

    def build_append(self, pool: Pool, dtype: torch.dtype) -> Transfer:
        """From values of that type."""

    def build_gather(self, pool: Pool, dtype: torch.dtype) -> Transfer:
        """To values of that type."""

    def merge(self, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
        """`[parts, rows, width]` and `[parts, rows]` into `[rows, width]` and `[rows]`; all contiguous."""


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def cache_addresses(cache: KVCache) -> tuple[int, int, int]:
    """Of the first token's latent part, its rotary part wherever that lives, and the scales."""
    data, scales, rope = cache._planes
    rotary = (data if rope is None else rope).data_ptr() + cache._pool.rotary_offset
    return data.data_ptr(), rotary, address(scales)
