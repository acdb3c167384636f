"""All that the host knows of a decode call without reading the device, as keys that are quick to make."""

from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.contract import Call
from ..cache import Pool, pool_of
from ..data.facts import Facts, Raw, raw
from ..layouts import Addressing, addressing_of

TENSORS = tuple(x.name for x in fields(Call) if x.type in (Tensor, Tensor | None) and x.name != "lse")
FLAGS = tuple(x.name for x in fields(Call) if x.type is bool)
LABELS = tuple({"q_rope": "q's rotary part"}.get(name, name) for name in TENSORS)  # as errors call them

_tensors_of, _flags_of = attrgetter(*TENSORS), attrgetter(*FLAGS)

# The cache, the layout, TENSORS, FLAGS and the back end's name.
Signature = tuple[Pool, Addressing, tuple[Raw, ...], tuple[bool, ...], str | None]


def signature_of(call: Call) -> Signature:
    try:
        pool, addressing = call.cache._pool, call.layout._addressing
    except AttributeError:  # these say what is wrong
        pool, addressing = pool_of(call.cache), addressing_of(call.layout)
    raws = [None if x is None else raw(label, x) for label, x in zip(LABELS, _tensors_of(call))]  # noqa: B905
    return pool, addressing, tuple(raws), _flags_of(call), call.backend


class Given(NamedTuple):
    """The tensors of a call that were not left out."""

    tensors: dict[str, Facts]  # by their names in `Call`
    form: tuple[Any, ...]


@lru_cache(maxsize=4096)
def given_of(raws: tuple[Raw, ...]) -> Given:
    tensors, form = {}, []
    for name, label, own in zip(TENSORS, LABELS, raws):  # noqa: B905
        if own is not None:
            tensors[name] = facts = Facts.required(label, own)
            form.append((name, facts.form))
    return Given(tensors, tuple(form))
