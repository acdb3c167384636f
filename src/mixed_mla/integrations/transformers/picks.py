"""The tokens that a top-k family's indexer picks for each query."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .masks import Mask

COUNTS = "counts"  # the kind of mask that such a family's modules get


def is_indexed(module: Any) -> bool:
    """A layer whose `indexer` is None takes an earlier layer's picks, unless its type says otherwise."""
    if not hasattr(module, "indexer"):
        return False
    types = getattr(module.config, "layer_types", None)
    return module.indexer is not None or not types or types[module.layer_idx] != "full_attention"


class Counts(Mask):
    """`[batch, length + 1]`: how many tokens before each place are not padding."""

    def seen(self) -> Tensor | None:
        if (
            self._seen is None
            and isinstance(self.given, Tensor)
            and self.given.shape[1:] == (self.length + 1,)
        ):
            self._seen = self.given.diff() > 0
        return self._seen


def slots_of(picks: Tensor, room: int, length: int) -> Tensor:
    """From `[batch, queries, k]` places in a sequence. As in the stock mask, a token counts once at most."""
    picks = picks.sort().values
    counted = (picks > pad(picks, (1, -1), value=-1).clamp_(min=-1)) & (picks < length)
    firsts = torch.arange(len(picks), device=picks.device)[:, None, None] * room
    return (picks + firsts).where(counted, -1)
