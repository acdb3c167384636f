"""bf16 copies of each sequence's first and newest tokens, which a query reads in place of the encoded ones.

Every token is encoded too, so nothing moves when one leaves the window. A *place* is a token's index in its
sequence, padding included.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...layouts import Layout, Ragged, Sparse
from .picks import slots_of
from .step import Step

FIRST = 4  # tokens, on which models put much of their attention whatever the text
SPARE = 32  # more copies than a query reads, to crop drafts from. An assistant drafts 20 by default


def _firsts(starts: Tensor) -> Tensor:
    return starts[:, None] + torch.arange(FIRST, device=starts.device)


def _no_starts(batch: int, device: torch.device) -> Tensor:
    return torch.zeros(batch, dtype=torch.int64, device=device)


def _arrivals(seen: Tensor | None, starts: Tensor, length: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The starts after `count` more tokens, which of the first tokens are new, and which new one each is."""
    padding = 0 if seen is None else (seen[:, length:].cumsum(1) == 0).sum(1)
    starts = starts.where(starts < length, length + padding)
    indices = (_firsts(starts) - length)[..., None]
    return starts, indices >= 0, indices.clamp(0, count - 1)


def _queries(count: int, length: int, device: torch.device) -> Tensor:
    """Their places, as a column."""
    return torch.arange(length - count, length, device=device)[:, None]


def _after_padding(
    padding: Tensor, causal: bool, starts: Tensor, size: int, held: int, room: int, count: int, length: int
) -> tuple[Layout, Layout]:
    """The encoded tokens are one run. It ends `size` early, so causality hides each query's own window."""
    batch, device = len(starts), starts.device
    starts = starts.where(starts <= padding, -FIRST)  # with tokens shown before them, they would cut the run
    begins = padding.maximum(starts + FIRST).clamp(max=length)
    indptr = torch.arange(batch + 1, device=device) * room + pad(begins, (0, 1))
    encoded = Ragged(indptr, (length - size - begins).clamp(min=0))

    queries, firsts = _queries(count, length, device), _firsts(starts)[:, None]
    lasts = queries if causal else torch.full_like(queries, length - 1)
    newest = torch.arange(length - held, length, device=device)
    sees_first = (firsts >= padding[:, None, None]) & (firsts <= lasts)
    sees_newest = (newest >= begins[:, None, None]) & (newest > queries - size) & (newest <= lasts)
    slots = torch.arange(batch * (FIRST + held), device=device).view(batch, 1, -1)
    return encoded, Sparse(slots.where(torch.cat([sees_first, sees_newest], 2), -1))


def _of_places(
    places: Tensor, starts: Tensor, size: int, held: int, room: int, length: int
) -> tuple[Layout, Layout]:
    """From `[batch, queries, k]` places, of which -1 is none."""
    after_start = places - starts[:, None, None]
    is_first = (after_start >= 0) & (after_start < FIRST)
    is_copied = is_first | (places > _queries(places.shape[1], length, places.device) - size)
    is_copied &= (places >= 0) & (places < length)
    copies = after_start.where(is_first, places - length + FIRST + held).where(is_copied, -1)
    copied = slots_of(copies, FIRST + held, FIRST + held)
    return (
        Sparse(slots_of(places.where(~is_copied, -1), room, length)),
        Sparse(copied.topk(min(copied.shape[2], FIRST + held)).values),
    )


def _of_shown(shown: Tensor, starts: Tensor, size: int, held: int, room: int) -> tuple[Layout, Layout]:
    places = torch.arange(shown.shape[2], device=starts.device).where(shown.to(starts.device), -1)
    return _of_places(places, starts, size, held, room, shown.shape[2])


class Copies(NamedTuple):
    """Never changed in place, so a failed pass has only to put the old one back.

    Layers whose `starts` are equal mostly share that tensor, and a step then works out its layouts once.
    """

    tokens: Tensor  # [batch, FIRST + held, width]: the first tokens, then a run that ends with the newest
    starts: Tensor  # [batch]: the place of the first token that is no padding; with none, the length or more

    @classmethod
    def empty(cls, batch: int, width: int, device: torch.device, step: Step) -> "Copies":
        tokens = torch.zeros(batch, FIRST, width, dtype=torch.bfloat16, device=device)
        return cls(tokens, step.once(_no_starts, batch, device))

    @property
    def held(self) -> int:
        return self.tokens.shape[1] - FIRST

    def appended(self, values: Tensor, length: int, held: int, step: Step) -> "Copies":
        """With `[batch, count, width]` values after `length` tokens, and room for the newest `held`."""
        values, count = values.bfloat16(), values.shape[1]
        seen = step.seen(length + count, values.device)
        starts, is_new, indices = step.once(_arrivals, seen, self.starts, length, count)
        firsts = values.take_along_dim(indices, 1).where(is_new, self.tokens[:, :FIRST])
        kept = max(held - count, 0)
        older = pad(self.tokens[:, FIRST:], (0, 0, kept - self.held, 0))  # a negative pad cuts
        return Copies(torch.cat([firsts, older, values[:, -held:]], 1), starts)

    def cropped(self, length: int, kept: int, decoded: Callable[[int, int], Tensor]) -> "Copies":
        """From `length` tokens to `kept`. `decoded(begin, end)` stands in for the copies that are gone."""
        left = max(self.held - (length - kept), 0)
        older = decoded(max(kept - self.held, 0), max(kept - left, 0)).bfloat16()
        older = pad(older, (0, 0, self.held - left - older.shape[1], 0))
        parts = self.tokens[:, :FIRST], older, self.tokens[:, FIRST : FIRST + left]
        return Copies(torch.cat(parts, 1), self.starts)

    def laid_over(self, values: Tensor, size: int) -> Tensor:
        """All the tokens, `[batch, length, width]`, with the first and the newest `size` replaced."""
        tokens, length = self.tokens.to(values.dtype), values.shape[1]
        count = min(size, length)
        # The last rows take the first tokens that have yet to come.
        values = torch.cat([values[:, : length - count], tokens[:, -count:], tokens[:, :FIRST]], 1)
        places = _firsts(self.starts.clamp(max=length))[..., None].expand(-1, -1, values.shape[2])
        return values.scatter_(1, places, tokens[:, :FIRST])[:, :length]

    def layouts(
        self, size: int, room: int, count: int, length: int, step: Step, picks: Tensor | None
    ) -> tuple[Layout, Layout]:
        """Of the encoded tokens, for a causal call, and of the copies. A query sees a token in one alone."""
        own = self.starts, size, self.held, room
        if picks is not None:
            return _of_places(picks.to(self.starts), *own, length)
        if step.mask is not None and step.mask.shown is not None:
            return step.once(_of_shown, step.mask.shown, *own)
        padding = step.once(step.padding, len(self.starts), self.starts.device)
        return step.once(_after_padding, padding, step.causal, *own, count, length)
