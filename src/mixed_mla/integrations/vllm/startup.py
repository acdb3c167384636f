"""Compiles every kernel while vLLM starts, and shows our scratch memory to its plan."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ... import Paged, Sparse, warmup
from ...formats import Widths
from ..rotation import ROTATED
from .caches import ONLY_OURS, parts, sample
from .readback import piece_bytes

MOST_QUERIES = 16  # of a request that goes to decode, unless drafts need more: the most that are tested

_held: dict[torch.device, Tensor] = {}


@dataclass(frozen=True)
class Form:
    """What all of a layer's calls have in common."""

    cache: str  # vLLM's name
    widths: Widths
    dtype: torch.dtype
    device: torch.device
    heads: int
    sparse: bool
    return_lse: bool
    batch_invariant: bool


@cache
def compile_kernels(form: Form, page_size: int, most_queries: int) -> int:
    """Returns the most scratch memory that a call takes, in bytes."""
    kv = sample(form.cache, form.widths, page_size, form.dtype, form.device)
    indices = torch.zeros(1, 2, dtype=torch.int32, device=form.device)
    layout = Sparse(indices, indices[:, 0]) if form.sparse else Paged(indices, indices[:, 0])

    def warm(*leading: int, q_indptr: Tensor | None = None) -> int:
        q = torch.empty(*leading, form.heads, form.widths.total, dtype=form.dtype, device=form.device)
        flags = {"return_lse": form.return_lse, "batch_invariant": form.batch_invariant}
        return warmup(
            parts(*q.split(form.widths, dim=-1)), kv, layout, backend=None, q_indptr=q_indptr, **flags
        )

    if form.sparse:
        return warm(1)
    return max(warm(1, q_indptr=indices[0]), *(warm(1, count + 1) for count in range(most_queries)))


def scratch_bytes(form: Form, page_size: int) -> int:
    decoding = 2 * compile_kernels(form, page_size, MOST_QUERIES)  # in the graphs' pool, and outside it
    return decoding + (piece_bytes(form.widths, form.cache in ROTATED) if form.cache in ONLY_OURS else 0)


def hold_scratch(form: Form, size: int) -> None:
    """vLLM measures its memory in a run that skips attention. So as much as ours takes is held until then."""
    if size > len(_held.get(form.device, ())):
        _held[form.device] = torch.empty(size, dtype=torch.uint8, device=form.device)


def release_scratch() -> None:
    _held.clear()
