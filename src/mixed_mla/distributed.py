"""Context-parallel decode: each rank of a `torch.distributed` group holds a shard of every request."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import api
from .backends.contract import Spec
from .cache import KVCache
from .data.facts import INDEX_DTYPES, Facts
from .layouts import Layout, Sparse
from .runtime.checks import New, Values
from .runtime.inspection import examine

__all__ = ["decode"]


def _lengths(layout: Layout, page_size: int) -> Tensor:
    indptr, indices, lengths = layout.tensors
    if indptr is None or (lengths is not None and layout.kind != "page_list_last"):
        assert lengths is not None
        return lengths.long()
    room = indptr.long().diff() * (1 if indices is None else page_size)
    return (
        room if lengths is None else (room - page_size + lengths).where(lengths >= 0, -1).where(room != 0, 0)
    )


def _slots(layout: Layout, page_size: int, positions: Tensor) -> Tensor:
    """Of `[batch, n]` positions in the shard. A position past its request's room gives -2, a bad slot."""
    indptr, indices, _ = layout.tensors
    entries = positions if indices is None else positions // page_size
    if indptr is None:
        assert indices is not None
        inside = entries < indices.shape[1]
    else:
        entries = entries + indptr[:-1, None]
        inside = entries < indptr[1:, None]
    if indices is None or indices.numel() == 0:
        return entries.where(inside & (indices is None), -2)
    entries = entries.clamp(0, indices.shape[-1] - 1)
    pages = (indices.gather(1, entries) if indptr is None else indices[entries]).long()
    return (pages * page_size + positions % page_size).where(inside & (pages >= 0), -2)


def _check_positions(
    spec: Spec, batch: int, total_lengths: Tensor | None, starts: Tensor | None, interleave: int | None
) -> None:
    for name, tensor in ("total_lengths", total_lengths), ("starts", starts):
        if tensor is not None:
            facts = Facts.of(name, tensor)
            facts.expect_dtype(INDEX_DTYPES)
            facts.expect_beside(spec.pool.data._replace(name="q"))
            if facts.shape != (batch,):
                raise facts.wrong_shape(f"({batch},), one for each request")
    if interleave is not None and (not isinstance(interleave, int) or interleave < 1):
        raise ValueError(f"interleave is {interleave!r}; expected a count of tokens, 1 or more.")
    if (starts is not None) + (interleave is not None) != (total_lengths is not None):
        raise ValueError("total_lengths goes with one of starts and interleave.")
    if spec.masks:
        if "q_indptr" in spec.options:
            raise ValueError("q_indptr needs causal=False here. Give a causal q with 4 axes.")
        if spec.q_len > 1 and total_lengths is None:
            raise ValueError("A causal q_len above 1 needs total_lengths, with starts or interleave.")


def _attend_causally(
    q: Values, cache: KVCache, layout: Layout, seen: Tensor, new: New | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Query `i` sees `seen[:, i]` of the shard's tokens. What all see is read once; the rest, by slot."""
    page_size, (indptr, indices, _) = cache._pool.page_size, layout.tensors
    seen = seen.minimum(_lengths(layout, page_size)[:, None])
    common = Layout(layout.kind.removesuffix("_last"), indptr, indices, seen[:, 0])
    positions = seen[:, :1].clamp(min=0) + torch.arange(seen.shape[1] - 1, device=seen.device)
    rest = Sparse(
        _slots(layout, page_size, positions)[:, None].where(positions[:, None] < seen[..., None], -1)
    )
    parts = [
        api.decode(q, cache, part, causal=False, return_lse=True, new=own, **options)
        for part, own in ((common, new), (rest, None))
    ]
    return api.merge([out for out, _ in parts], [lse for _, lse in parts], backend=options["backend"])


def decode(
    q: Values,
    cache: KVCache,
    layout: Layout,
    *,
    softmax_scale: float,
    causal: bool = True,
    total_lengths: Tensor | None = None,
    starts: Tensor | None = None,
    interleave: int | None = None,
    group: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    q_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    new: New | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mixed_mla.decode` over the shards of all ranks. Every rank gives the same q, and gets the same result.

    `cache` and `layout` are this rank's shard, which may be empty. One all-gather carries 1,028 bytes for
    each query and head from each rank. A causal `q_len` above 1 needs the tokens' global positions:

    Args:
        total_lengths: `[batch]`, each request's tokens on all ranks together.
        starts: `[batch]`, the position of this shard's first token, where a shard is one run of tokens.
        interleave: or else, tokens are dealt to the ranks in turn, so many at a time.
        group: by default, the whole world.
        new: tokens to append to this rank's shard first. Those that belong to other ranks have slot -1.
    """
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "q_indptr": q_indptr, "q_scale": q_scale}
    spec, _ = examine(q, cache, layout, causal=causal, return_lse=return_lse, new=new, **options)
    _check_positions(spec, layout._addressing.batch, total_lengths, starts, interleave)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("This process is not a member of group.")
    options["backend"] = backend

    if total_lengths is None or not spec.masks or spec.q_len == 1:
        out, lse = api.decode(q, cache, layout, causal=False, return_lse=True, new=new, **options)
    else:
        ends = (total_lengths[:, None] + torch.arange(1 - spec.q_len, 1, device=spec.device)).clamp(min=0)
        if interleave:
            rounds, rest = ends // (ranks * interleave), ends % (ranks * interleave)
            seen = rounds * interleave + (rest - rank * interleave).clamp(0, interleave)
        else:
            assert starts is not None
            seen = (ends - starts[:, None]).clamp(min=0)
        out, lse = _attend_causally(q, cache, layout, seen, new, options)

    own = torch.cat([out.view(torch.float32), lse[..., None]], -1)
    every = own.new_empty(ranks, *own.shape)
    dist.all_gather(list(every), own, group)
    out, lse = api.merge(every[..., :-1].view(out.dtype), every[..., -1], backend=backend)
    return (out, lse) if return_lse else out
