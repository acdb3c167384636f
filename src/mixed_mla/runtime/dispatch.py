"""From a call to the first back end that accepts it, and to the launcher that is kept for all of its form."""

import importlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..backends.contract import Backend, Call, Launch, Launcher, Spec
from ..cache import Pool
from ..data.facts import either
from ..data.torch_private import tensor_maker
from .checks import check_sizes, check_spec
from .signature import Signature, given_of

BACKENDS = ("hopper", "triton", "cpu")  # in order of preference
MOST_KEPT = 1024  # launchers. An engine has a few for each shape of cache


def load(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}; expected {either((*BACKENDS, None))}.")
    return cast(Backend, importlib.import_module(f"..backends.{name}", __package__))


def _declines(backend: Backend, work: Spec | Pool | None) -> str | None:
    if isinstance(work, Spec):
        return backend.SERVES.lacks(work) or backend.declines(work.pool, work)
    return (backend.SERVES.lacks_format(work.format) or backend.declines(work, None)) if work else None


def verdicts(
    device: torch.device, work: Spec | Pool | None, name: str | None
) -> Iterator[tuple[str, str | None]]:
    """Each candidate's name, and why it declines a decode call, a cache, or the device alone."""
    for candidate in BACKENDS if name is None else (name,):
        backend = load(candidate)
        yield candidate, backend.unavailable(device) or _declines(backend, work)


@lru_cache(maxsize=MOST_KEPT)
def choose(device: torch.device, work: Spec | Pool | None, name: str | None) -> Backend:
    reasons = []
    for candidate, reason in verdicts(device, work, name):
        if reason is None:
            return load(candidate)
        reasons.append(f"\n  {candidate}: {reason}")
    who = "No back end can" if name is None else f"backend={name!r} cannot"
    raise ValueError(f"{who} run this call on {device}.{''.join(reasons)}")


def gpu_of(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


_kept: dict[tuple[Any, ...], Any] = {}
find_kept = _kept.get


def keep(form: tuple[Any, ...], launcher: Any) -> Any:
    if len(_kept) >= MOST_KEPT:
        _kept.clear()
    _kept[form] = launcher
    return launcher


class _Kept(NamedTuple):
    spec: Spec
    launcher: Launcher
    gpu: int | None
    make: Callable[..., Tensor]
    rows: tuple[int, ...]  # the shape of an LSE, less its first axis
    lse_strides: tuple[int, ...]
    out_strides: tuple[int, ...]


def _build(spec: Spec, rows: tuple[int, ...], name: str | None) -> _Kept:
    launcher = choose(spec.device, spec, name).build(spec)
    lse, out = (
        torch.empty(1, *rows, *end, device="meta").stride() for end in ((), (spec.pool.widths.latent,))
    )
    return _Kept(spec, launcher, gpu_of(spec.device), tensor_maker(spec.device), rows, lse, out)


class Prepared(NamedTuple):
    """The functions work on the current device, which must be `gpu`."""

    launch: Launch
    new_out: Callable[[], Tensor]
    new_lse: Callable[[], Tensor]
    gpu: int | None
    extents: tuple[int, ...]  # where `out` is given: its own, q's, q_rope's and the cache's


def _nothing(call: Call) -> None:
    """The launch of a call that has no queries."""


@lru_cache(maxsize=4096)
def prepare(signature: Signature) -> Prepared:
    """A model's layers share one of these in each step. A new size costs only `check_sizes` and `bind`."""
    pool, layout, raws, flags, name = signature
    tensors, form = given_of(raws)
    form = pool, layout.form, form, flags, name
    if (kept := find_kept(form)) is None:
        kept = keep(form, _build(check_spec(pool, layout, tensors, flags), tensors["q"].shape[1:-1], name))
    spec, launcher, gpu, make, rows, lse_strides, out_strides = kept
    sizes = check_sizes(spec, layout, tensors)
    q, extents = tensors["q"], cast(tuple[int, ...], ())
    if out := tensors.get("out"):
        extents = out.extent, q.extent, tensors["q_rope"].extent if "q_rope" in tensors else 0, *pool.extents
    rows = q.shape[0], *rows
    return Prepared(
        launcher.bind(sizes) if sizes.queries and layout.batch else _nothing,
        partial(make, (*rows, pool.widths.latent), out_strides, spec.out_dtype),
        partial(make, rows, lse_strides, torch.float32),
        gpu,
        extents,
    )


def forget() -> None:
    """Drops every choice and launcher, after a change to a back end."""
    _kept.clear()
    choose.cache_clear()
    prepare.cache_clear()
