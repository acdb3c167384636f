"""From a call to the first back end that accepts it, and to a launcher kept for the next such call."""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .backends import Backend, Launch
from .cache import KVCache, pool_of
from .facts import either, raw
from .formats import Format
from .layouts import Layout, addressing_of
from .spec import Spec, describe

BACKENDS = ("hopper", "triton", "cpu")  # in order of preference


def load(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}; expected {either((*BACKENDS, None))}.")
    return cast(Backend, importlib.import_module(f".backends.{name}", __package__))


def _declines(backend: Backend, work: Spec | Format | None) -> str | None:
    if isinstance(work, Spec):
        return backend.SERVES.lacks(work) or backend.declines(work)
    return backend.SERVES.lacks_format(work) if work else None


def verdicts(
    device: torch.device, work: Spec | Format | None, name: str | None
) -> Iterator[tuple[str, str | None]]:
    """Each candidate's name, and why it declines a decode call, a format's codec, or the device alone."""
    for candidate in BACKENDS if name is None else (name,):
        backend = load(candidate)
        yield candidate, backend.unavailable(device) or _declines(backend, work)


def choose(device: torch.device, work: Spec | Format | None, name: str | None) -> Backend:
    reasons = []
    for candidate, reason in verdicts(device, work, name):
        if reason is None:
            return load(candidate)
        reasons.append(f"\n  {candidate}: {reason}")
    who = "No back end can" if name is None else f"backend={name!r} cannot"
    raise ValueError(f"{who} run this call on {device}.{''.join(reasons)}")


@cache
def for_format(device: torch.device, format: Format | None, name: str | None) -> Backend:
    return choose(device, format, name)


def signature(
    q: Tensor,
    q_rope: Tensor | None,
    q_indptr: Tensor | None,
    q_scale: Tensor | None,
    cache: KVCache,
    layout: Layout,
    out: Tensor | None,
) -> tuple[Any, ...]:
    """The first arguments of `spec.describe`. It holds no value that lives on a device."""
    try:
        pool, addressing = cache._pool, layout._addressing
    except AttributeError:  # these say what is wrong
        pool, addressing = pool_of(cache), addressing_of(layout)
    return (
        pool,
        addressing,
        raw("q", q),
        None if q_rope is None else raw("q", q_rope),
        None if q_indptr is None else raw("q_indptr", q_indptr),
        None if q_scale is None else raw("q_scale", q_scale),
        None if out is None else raw("out", out),
    )


class Prepared(NamedTuple):
    """The functions work on the current device, which must be `gpu`."""

    launch: Launch
    new_out: Callable[[], Tensor]
    new_lse: Callable[[], Tensor]
    gpu: int | None
    extents: tuple[int, ...]  # of out, q, q_rope and the cache's tensors


def _maker(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Allocates as Inductor does, which spares the 2 µs that `torch.empty` spends in the dispatcher."""
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return partial(empty, shape, torch.empty(shape, device="meta").stride(), dtype)


def _nothing(*_: object) -> None:
    """The launch of a call that has no queries."""


@lru_cache(maxsize=4096)
def prepare(
    signature: tuple[Any, ...], causal: bool, lse: bool, invariant: bool, name: str | None
) -> Prepared:
    spec = describe(*signature, causal, lse, invariant)  # type: ignore[call-arg]
    backend = choose(spec.device, spec, name)
    launch = backend.build(spec).launch if spec.queries and spec.layout.batch else _nothing
    shape, device = spec.out.shape, spec.device
    makers = _maker(shape, spec.out.dtype, device), _maker(shape[:-1], torch.float32, device)
    extents = spec.out.extent, spec.q.extent, spec.q_rope.extent if spec.q_rope else 0, *spec.pool.extents
    return Prepared(launch, *makers, device.index if device.type == "cuda" else None, extents)
