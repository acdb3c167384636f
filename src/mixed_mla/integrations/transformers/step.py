"""What the layers of one forward pass share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...data import torch_private
from ...layouts import Layout, Ragged, Sparse
from .masks import Mask
from .picks import COUNTS, Counts


def _version(mask: Any) -> object:
    """Counts changes in place, where torch keeps count."""
    counted = isinstance(mask, Tensor) and not torch.compiler.is_compiling() and not mask.is_inference()
    return torch_private.version_of(mask) if counted else 0


def _slots(batch: int, room: int, begin: int, end: int, device: torch.device) -> Tensor:
    return torch.arange(batch, device=device)[:, None] * room + torch.arange(begin, end, device=device)


class Step:
    """`can_repeat` says whether the pass may be run again. If so, checks of values can wait for its end."""

    def __init__(self, can_repeat: Callable[[], bool] | None = None) -> None:
        self._can_repeat = can_repeat
        self._alarms: dict[torch.device, list[Tensor]] = {}
        self._made: dict[tuple[Any, ...], Any] = {}
        self._facts: tuple[Any, ...] = ()
        self.mask: Mask | None = None

    def use_mask(
        self, given: Any, kind: str | None, causal: bool, batch: int, count: int, length: int
    ) -> Mask:
        """Layers mostly get the same mask, which is then read once."""
        facts = kind, causal, batch, count, length, _version(given)
        if self.mask is None or self.mask.given is not given or self._facts != facts:
            self.mask = (Counts if kind == COUNTS else Mask)(given, kind, causal, batch, count, length)
            self._facts, self._made = facts, {}
        return self.mask

    def seen(self, length: int, device: torch.device) -> Tensor | None:
        seen = self.mask.seen() if self.mask is not None and self.mask.length == length else None
        return None if seen is None else seen.to(device)

    def defers(self) -> bool:
        if self._can_repeat is not None and not self._alarms and not self._can_repeat():
            self._can_repeat = None
        return self._can_repeat is not None

    def watch(self, alarms: Tensor) -> None:
        """If any of these booleans is true, the pass must be repeated."""
        self._alarms.setdefault(alarms.device, []).append(alarms.flatten())

    def must_repeat(self) -> bool:
        """Waits for each device once."""
        return any(torch.cat(alarms).any() for alarms in self._alarms.values())

    @property
    def causal(self) -> bool:
        return self.mask is None or self.mask.causal

    def padding(self, batch: int, device: torch.device) -> Tensor:
        """`[batch]`: how many tokens the mask hides on the left, where it hides no others."""
        if self.mask is None or self.mask.padding is None:
            return torch.zeros(batch, dtype=torch.int64, device=device)
        return self.mask.padding.to(device)

    def once(self, make: Callable[..., Any], *sizes: Any) -> Any:
        """`make(*sizes)`, kept for the layers that follow. A tensor among them is known by its identity."""
        if torch.compiler.is_compiling():  # as a key, a length would be fixed in the graph
            return make(*sizes)
        if (key := (make.__name__, *sizes)) not in self._made:
            self._made[key] = make(*sizes)
        return self._made[key]

    def slots(self, batch: int, room: int, begin: int, end: int, device: torch.device) -> Tensor:
        return self.once(_slots, batch, room, begin, end, device)

    def layout(self, batch: int, room: int, length: int, device: torch.device) -> Layout:
        return self.once(self._layout, batch, room, length, device)

    def _layout(self, batch: int, room: int, length: int, device: torch.device) -> Layout:
        if self.mask is not None and self.mask.shown is not None:
            slots = self.slots(batch, room, 0, length, device)
            return Sparse(slots[:, None].where(self.mask.shown.to(device), -1))
        padding = self.padding(batch, device)
        return Ragged(torch.arange(batch + 1, device=device) * room + pad(padding, (0, 1)), length - padding)
