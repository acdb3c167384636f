"""Whether appending to a call's cache can change any other of its inputs."""

from functools import lru_cache
from operator import attrgetter

from ..backends.contract import Call
from ..cache import Pool
from ..data.facts import Raw, extent_of, overlap
from ..layouts import Addressing
from .signature import TENSORS, Signature

_tensors_of = attrgetter(*TENSORS)


@lru_cache(maxsize=1024)
def _of_tensors(raws: tuple[Raw, ...]) -> tuple[int, ...]:
    return tuple(map(extent_of, raws))


@lru_cache(maxsize=1024)
def _of_layout(layout: Addressing) -> tuple[int, ...]:
    return tuple(facts.extent if facts else 0 for facts in (layout.indptr, layout.indices, layout.lengths))


@lru_cache(maxsize=1024)
def _of_pool(pool: Pool) -> tuple[tuple[int, ...], int]:
    """The extents of the planes that an append writes, and that of the one scale, which it only reads."""
    data, scales, rope = pool.extents
    return ((data, 0, rope), scales) if pool.format.one_scale else (pool.extents, 0)


def apart_from_tokens(call: Call, signature: Signature) -> bool:
    """Whether all else that the call reads lies outside the addresses of its cache's tokens."""
    planes, (written, scale) = call.cache._planes, _of_pool(call.cache._pool)
    inputs = (planes[1], *_tensors_of(call), *call.layout.tensors)
    extents = (scale, *_of_tensors(signature[1]), *_of_layout(call.layout._addressing))
    if call.extra:
        cache, layout = call.extra
        inputs += (*cache._planes, *layout.tensors)
        extents += (*cache._pool.extents, *_of_layout(layout._addressing))
    for plane, extent in zip(planes, written, strict=True):
        if extent and overlap((plane, *inputs), (extent, *extents)):
            return False
    return True
