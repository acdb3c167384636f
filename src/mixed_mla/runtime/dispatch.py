"""From a call to the first back end that accepts it, and to the launcher that is kept for all of its form."""

import importlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..backends.contract import Backend, Call, Launch, Launcher, Spec
from ..cache import Pool
from ..data.facts import either, extent_of
from ..data.torch_private import tensor_maker
from . import drained
from .checks import OUT, Q_ROPE, Q, check, sizes_of
from .joined import Joined, parts_of
from .signature import Signature, form_of

BACKENDS = ("hopper", "cdna4", "triton", "cpu")  # in order of preference
OPT_IN = {"cdna4": "no card has run it yet, so it serves only a call that names it"}
MOST_KEPT = 8192  # on a shelf: enough for a few forms of call at each batch size


def load(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}; expected {either((*BACKENDS, None))}.")
    return cast(Backend, importlib.import_module(f"..backends.{name}", __package__))


def _declines(backend: Backend, work: Spec | Pool | None) -> str | None:
    if isinstance(work, Spec):
        parts = parts_of(drained.without_sinks(work))
        reasons = (backend.SERVES.lacks(part) or backend.declines(part.pool, part) for part in parts)
        return next(filter(None, reasons), None)
    return (backend.SERVES.lacks_format(work.format) or backend.declines(work, None)) if work else None


def verdicts(
    device: torch.device, work: Spec | Pool | None, name: str | None
) -> Iterator[tuple[str, str | None]]:
    """Each candidate's name, and why it declines a decode call, a cache, or the device alone."""
    for candidate in BACKENDS if name is None else (name,):
        backend = load(candidate)
        reason = backend.unavailable(device) or _declines(backend, work)
        yield candidate, reason or (OPT_IN.get(candidate) if name is None else None)


@lru_cache(maxsize=MOST_KEPT)
def choose(device: torch.device, work: Spec | Pool | None, name: str | None) -> Backend:
    reasons = []
    for candidate, reason in verdicts(device, work, name):
        if reason is None:
            return load(candidate)
        reasons.append(f"\n  {candidate}: {reason}")
    who = "No back end can" if name is None else f"backend={name!r} cannot"
    raise ValueError(f"{who} run this call on {device}.{''.join(reasons)}")


def launcher_of(backend: Backend, spec: Spec) -> Launcher:
    in_two = spec.extra and not backend.SERVES.joins_extra(spec)
    if drained.OPTION in spec.options and (in_two or drained.OPTION not in backend.SERVES.options):
        return drained.Drained(launcher_of(backend, drained.without_sinks(spec)), spec)
    return Joined(backend, spec) if in_two else backend.build(spec)


def gpu_of(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


class Shelf(dict[Any, Any]):
    """What is kept for later calls. It is emptied when it is full, which an engine never makes it."""

    def keep(self, key: Any, value: Any) -> Any:
        if len(self) >= MOST_KEPT:
            self.clear()
        self[key] = value
        return value


launchers = Shelf()  # by the form of a call
bound = Shelf()  # `Prepared`, by signature


class _Kept(NamedTuple):
    spec: Spec
    launcher: Launcher
    gpu: int | None
    make: Callable[..., Tensor]
    rows: tuple[int, ...]  # the shape of an LSE, less its first axis
    lse_strides: tuple[int, ...]
    out_strides: tuple[int, ...]


def _build(spec: Spec, rows: tuple[int, ...], name: str | None) -> _Kept:
    launcher = launcher_of(choose(spec.device, spec, name), spec)
    lse, out = (
        torch.empty(1, *rows, *end, device="meta").stride() for end in ((), (spec.pool.widths.latent,))
    )
    return _Kept(spec, launcher, gpu_of(spec.device), tensor_maker(spec.device), rows, lse, out)


class Prepared(NamedTuple):
    """The functions work on the current device, which must be `gpu`."""

    batch: int  # that the layout must have
    launch: Launch
    new_out: Callable[[], Tensor]
    new_lse: Callable[[], Tensor] | None
    gpu: int | None
    extents: tuple[int, ...]  # where `out` is given: its own, q's, q_rope's and the caches'


def _nothing(call: Call) -> None:
    """The launch of a call that has no queries."""


def prepare(call: Call, signature: Signature) -> Prepared:
    """For a signature that is new, as at each new batch size, or a layout whose batch does not match it."""
    fixed, raws = signature
    form = fixed, *[own and form_of(own) for own in raws]
    if (kept := launchers.get(form)) is None:
        kept = launchers.keep(form, _build(check(call, signature), tuple(call.q.shape[1:-1]), call.backend))
    spec, launcher, gpu, make, rows, lse_strides, out_strides = kept
    sizes, batch = sizes_of(call, signature, spec), call.layout._addressing.batch
    extents: tuple[int, ...] = ()
    if call.out is not None:
        extents = *map(extent_of, (raws[OUT], raws[Q], raws[Q_ROPE])), *spec.pool.extents
        extents += spec.extra.pool.extents if spec.extra else ()
    rows = raws[Q][0][0], *rows  # type: ignore[index]
    prepared = Prepared(
        batch,
        launcher.bind(sizes) if sizes.queries and batch else _nothing,
        partial(make, (*rows, spec.pool.widths.latent), out_strides, spec.out_dtype),
        partial(make, rows, lse_strides, torch.float32) if call.return_lse else None,
        gpu,
        extents,
    )
    return bound.keep(signature, prepared)


def forget() -> None:
    """Drops every choice and launcher, after a change to a back end."""
    choose.cache_clear()
    launchers.clear()
    bound.clear()
