"""Which parts of a model are still the code that transformers and torch ship."""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...data.facts import either
from ...data.torch_private import has_forward_hooks
from . import patches

CACHE_NAMES = ("cache", "past_key_values")  # of the models' argument, in newer and older transformers
PACKAGES = ("torch.", "transformers.", "peft.")


def ancestor(module: Any) -> Any:
    """Its class among transformers' models, or None. A model's remote code has other internals."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("transformers.models."):
            return kind
    return None


def is_attention(module: Any) -> bool:
    """In every family, latent attention has a method that turns latents into keys and values."""
    return hasattr(ancestor(module), "expand_kv")


def is_windowed(module: Any) -> bool:
    """Its few tokens stay in the model's own cache layer, under the model's own attention."""
    return getattr(module, "sliding_window", None) is not None


def attentions(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_attention(module)]


def bodies(model: nn.Module) -> list[Any]:
    """The stacks of layers that have latents, whether or not their attention is still transformers' own."""
    return [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and (kind := ancestor(module))
        and kind.forward is not nn.Module.forward
        and isinstance(layers := getattr(module, "layers", None), nn.ModuleList)
        and any(hasattr(part, "kv_b_proj") for part in layers.modules())
    ]


def parameters_of(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def cache_name(parameters: list[str]) -> str:
    for name in CACHE_NAMES:
        if name in parameters:
            return name
    raise RuntimeError(
        f"This release of transformers is not supported: no argument is {either(CACHE_NAMES)}."
    )


def by_name(parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `forward`, with the cache as "cache" under whichever name it came."""
    given = dict(zip(parameters, args, strict=False)) | kwargs
    if "cache" not in parameters or "cache" not in given:
        given["cache"] = given.get("past_key_values")
    return given


def with_cache(parameters: list[str], given: dict[str, Any], cache: Any) -> dict[str, Any]:
    """The keywords for a `forward`, from `by_name`'s, with another cache."""
    return {name: x for name, x in given.items() if name not in CACHE_NAMES} | {cache_name(parameters): cache}


def is_shipped(function: Any) -> bool:
    """`functools.wraps` gives a stranger's function the name and the `__module__` of the one it wraps."""
    while inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith(PACKAGES):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def _only_moves_inputs(module: Any, method: Any) -> bool:
    """As the wrapper does that accelerate gives every module of a model that is spread over several GPUs."""
    if getattr(getattr(method, "func", None), "__module__", None) != "accelerate.hooks":
        return False
    hook = getattr(module, "_hf_hook", None)
    return hook is not None and type(hook).__name__ == "AlignDevicesHook" and not hook.offload


def stands_for_class(owner: Any, name: str, method: Any) -> bool:
    """Whether `method`, an attribute of one object or None, does what the class's method of the name does."""
    if isinstance(method, patches.Patch):
        return method.module is owner and stands_for_class(owner, name, method.displaced)
    return patches.is_class_method(owner, name, method) or (
        _only_moves_inputs(owner, method) and stands_for_class(owner, name, owner._old_forward)
    )


def has_method_of(owner: Any, kind: Any, name: str) -> bool:
    """Whether the method was replaced neither in `kind`, nor in a subclass, nor on the object."""
    method = getattr(type(owner), name, None)
    return (
        method is getattr(kind, name)
        and is_shipped(method)
        and stands_for_class(owner, name, vars(owner).get(name))
    )


def can_run_twice(body: nn.Module) -> bool:
    """Whether nothing inside would notice: no hook or stranger's code counts calls, and no dropout draws."""
    modules: list[Any] = [body]
    for module in modules:  # at each step, so without the names that `modules()` spells out
        if module.training or (module is not body and has_forward_hooks(module)):
            return False
        if "forward" in vars(module) and not stands_for_class(module, "forward", module.forward):
            return False
        modules += module.children()
    return all(is_shipped(kind.forward) for kind in {module.__class__ for module in modules})
