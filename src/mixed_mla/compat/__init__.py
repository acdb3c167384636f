"""Other projects' interfaces, translated to ours."""

import importlib
import importlib.util
import pkgutil
import sys
import warnings
from types import ModuleType

from . import _replace
from ._checks import expect_choice

__all__ = ["install"]

NAMES = tuple(_replace.DECODES)


def _original(name: str) -> ModuleType | None:
    """The package of that name, imported. A bare folder is none, nor is one that cannot be imported."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    try:
        return importlib.import_module(name)
    except Exception as failure:  # without their card, these packages raise errors of many types
        for path in _replace.modules(name):
            del sys.modules[path]
        message = (
            f"The original {name} cannot be imported ({failure!r}), so only mixed-mla's decode is there."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None


def install(name: str) -> None:
    """Make the MLA decode of "aiter", "flash_mla" or "flashinfer" ours, for this process.

    A package that is present keeps all else that it has. Where it is absent, our module takes its name.
    A function or class that was taken from the package before this call stays the original's.
    """
    expect_choice("name", name, *NAMES)
    ours, imported = importlib.import_module(f".{name}", __name__), sys.modules.get(name)
    if (original := imported or _original(name)) is None:
        inner = pkgutil.walk_packages(ours.__path__, f"{ours.__name__}.")
        for path in ours.__name__, *(module.name for module in inner):
            sys.modules[path.removeprefix(f"{__name__}.")] = importlib.import_module(path)
    elif original is not ours:
        _replace.decode(name, original, late=imported is not None)
