"""The cache layer of a top-k family: our latents, beside the indexer's own keys in transformers' own code."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicLayer, cache_utils

from .cache import LatentLayer


class _Absent(DynamicLayer):
    """Earlier releases have no such layer: their top-k families cache expanded keys and values."""


Compressed: Any = getattr(cache_utils, "DynamicCompressedLayer", _Absent)
IS_AVAILABLE = Compressed is not _Absent


class _Latents(LatentLayer, DynamicLayer):
    """Stands between `Compressed` and `DynamicLayer`, so that the `super()` calls of the first reach us."""


class IndexedLayer(Compressed, _Latents):
    def __init__(self, format: str, rotate: bool, window: int | None = None) -> None:
        super().__init__(format=format, rotate=rotate, window=window)

    def _streams(self, each: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Any]:
        """The indexer's state in new containers."""
        states, tails = self.compressed_states, self.compression_tails
        history = {name: list(records) for name, records in self.compression_history.items()}
        return {
            "compressed_states": {name: each(tensor) for name, tensor in states.items()},
            "compression_tails": {name: each(tensor) for name, tensor in tails.items()},
            "compression_history": defaultdict(list, history),
        }

    def mark(self) -> dict[str, Any]:
        """In place, a pass writes only groups that are incomplete, and the next writes those again."""
        return {**super().mark(), **self._streams()}

    def crop(self, tokens_to_remove: int) -> None:
        count = int(tokens_to_remove)
        super().crop(min(count - self.get_seq_length(), 0) if count > 0 else count)

    def __copy__(self) -> LatentLayer:
        twin: Any = super().__copy__()
        twin.__dict__.update(self._streams(Tensor.clone))
        return twin
