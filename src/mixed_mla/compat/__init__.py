"""Other projects' interfaces, translated to ours."""

import importlib
import pkgutil
import sys

from ..facts import either

__all__ = ["install"]

NAMES = ("aiter", "flash_mla", "flashinfer")


def install(name: str) -> None:
    """Make `import aiter`, `import flash_mla` or `import flashinfer` give our module of that name.

    It lasts for this process, and must come before the first import of the original.
    """
    if name not in NAMES:
        raise ValueError(f"name is {name!r}; expected {either(NAMES)}.")
    ours = importlib.import_module(f".{name}", __name__)
    if sys.modules.get(name, ours) is not ours:
        raise RuntimeError(f"The original {name} is already imported. Call install({name!r}) before that.")
    inner = pkgutil.walk_packages(getattr(ours, "__path__", []), f"{ours.__name__}.")
    for path in ours.__name__, *(module.name for module in inner):
        sys.modules[path.removeprefix(f"{__name__}.")] = importlib.import_module(path)
