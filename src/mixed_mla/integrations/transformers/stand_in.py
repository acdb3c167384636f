"""Lets a family's own code run with a few attributes replaced, and the model itself unchanged."""

from typing import Any


class StandIn:
    def __init__(self, original: Any, **replaced: Any) -> None:
        self._original = original
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
