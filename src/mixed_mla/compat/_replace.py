"""Putting our decode into a package that is present, and leaving the rest of it alone."""

import importlib
import importlib.util
import sys
from types import ModuleType

# For each package, the module that offers its decode and the decode's name there.
DECODES = {
    "aiter": ("mla", "mla_decode_fwd"),
    "flash_mla": ("flash_mla_interface", "flash_mla_with_kvcache"),
    "flashinfer": ("mla", "BatchMLAPagedAttentionWrapper"),
}
FLASH_MLA_DECODES = ("flash_mla_with_kvcache", "flash_mla_with_kvcache_fp8")


def modules(name: str) -> dict[str, ModuleType]:
    """A package and those of its modules that are imported."""
    return {path: module for path, module in list(sys.modules.items()) if path.partition(".")[0] == name}


def _rebind(name: str, attribute: str, old: object, new: object) -> None:
    """Under every name in the package. A module that is imported later takes it from one of these."""
    placeholder = getattr(old, "__name__", None) != attribute  # which may stand for other things too
    for module in modules(name).values():
        for alias, value in list(getattr(module, "__dict__", {}).items()):
            if value is old and (alias == attribute or not placeholder):
                setattr(module, alias, new)


def _stays(name: str, attribute: str, late: bool) -> bool:
    """Whether something of the original's, beside its decode, may still be needed by its own code."""
    if name == "flash_mla":  # only its decode reads its metadata, but a caller may hold that from before
        return late and attribute not in FLASH_MLA_DECODES
    return attribute == "MLAPlanMetadata"


def _watch_aiter(late: bool) -> None:
    """Its other kernels need its own metadata, and ours must hear of the options that went into that."""
    from .aiter import _plans
    from .aiter.ops.attention import _watched

    attribute = "get_mla_metadata_v1"
    for plan in {getattr(module, "__dict__", {}).get(attribute) for module in modules("aiter").values()}:
        if plan is not None:
            _rebind("aiter", attribute, plan, _watched(plan))
            _plans.notes_required = late


def _supply(name: str, original: ModuleType) -> None:
    """For a package with no MLA decode: what ours has at its top, and the inner module."""
    inner, ours = DECODES[name][0], importlib.import_module(f".{name}", __package__)
    sys.modules.setdefault(f"{name}.{inner}", getattr(ours, inner))
    for attribute in inner, *ours.__all__:
        if not hasattr(original, attribute):
            setattr(original, attribute, getattr(ours, attribute))


def decode(name: str, original: ModuleType, late: bool) -> None:
    """`late` says that the package was imported before, so that callers may hold its functions."""
    inner, entry = DECODES[name]
    ours, path = importlib.import_module(f".{name}.{inner}", __package__), f"{name}.{inner}"
    homes = [original]
    if path in sys.modules or (hasattr(original, "__path__") and importlib.util.find_spec(path)):
        homes.append(importlib.import_module(path))
    found = [getattr(home, entry) for home in homes if hasattr(home, entry)]
    if found and all(value is getattr(ours, entry) for value in found):
        return
    if late and not found:
        raise RuntimeError(f"Another {name} is already imported, with no {entry} to replace: {original!r}.")
    for attribute in ours.__all__:
        new, holders = getattr(ours, attribute), [home for home in homes if hasattr(home, attribute)]
        if holders and _stays(name, attribute, late):
            continue
        for home in holders:
            _rebind(name, attribute, getattr(home, attribute), new)
        for home in holders or homes:  # a name that a module makes on demand, or that this release lacks
            setattr(home, attribute, new)
    if name == "aiter":
        _watch_aiter(late)
    if not found:
        _supply(name, original)
