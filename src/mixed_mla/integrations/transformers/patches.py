"""Replacing a method of one module, in a way that can be undone and copied."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn


class Patch:
    """Calls `replacement(module, stock, ...)`, or the stock method while there is none."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.displaced = vars(module).get(name)  # None where the class's method was in force
        self.replacement: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method, under the name by which `inspect.signature` finds it."""
        return (
            partial(getattr(type(self.module), self.name), self.module)
            if self.displaced is None
            else self.displaced
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replacement is None:
            return self.__wrapped__(*args, **kwargs)
        return self.replacement(self.module, self.__wrapped__, *args, **kwargs)


def is_class_method(owner: Any, name: str, method: Any) -> bool:
    """Whether `method`, an attribute of one object or None, leaves the class's method in force."""
    if isinstance(method, MethodType):
        return method.__self__ is owner and method.__func__ is getattr(type(owner), name)
    return method is None


def of(module: nn.Module) -> Patch | None:
    """It is kept on the module, so that a deep copy has its own."""
    patch = vars(module).get("_mixed_mla_patch")
    return (
        None if patch is None or is_class_method(module, patch.name, vars(module).get(patch.name)) else patch
    )


def in_force(module: Any) -> bool:
    return (patch := of(module)) is not None and patch.replacement is not None


def apply(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    if (patch := of(module)) is None:
        patch = module._mixed_mla_patch = Patch(module, name)
        setattr(module, name, patch)
    patch.replacement = replacement


def undo(module: Any) -> None:
    """A patch that someone else has wrapped since stays in their chain, and does nothing."""
    if (patch := of(module)) is None:
        return
    patch.replacement = None
    if vars(module).get(patch.name) is patch:
        del module._mixed_mla_patch
        delattr(module, patch.name)
        if patch.displaced is not None:
            setattr(module, patch.name, patch.displaced)
