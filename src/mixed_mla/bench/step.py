"""A whole step: in each of many layers, an append to its own cache and a decode over it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import api
from ..cache import KVCache
from ..testing import Problem

Layer = Callable[[], Tensor]


@dataclass
class Step:
    """Each layer has its own copy of the cache. They share q and kv, which an engine too finds in L2."""

    problem: Problem  # as it is after the step. No layer writes to its cache
    layers: int
    kv: Tensor  # [batch, width]: each request's last token
    slots: Tensor

    @classmethod
    def of(cls, problem: Problem, layers: int) -> "Step":
        slots, device = torch.stack([own[-1] for own in problem.slots]), problem.q.device
        random = torch.Generator(device).manual_seed(1)
        kv = torch.randn(len(slots), problem.q.shape[-1], generator=random, device=device).to(problem.q.dtype)
        api.append(problem.cache, kv, slots)
        return cls(problem, layers, kv, slots)

    def ours(self, two_calls: bool, backend: str | None) -> list[Layer]:
        problem, kv, slots = self.problem, self.kv, self.slots
        decode = partial(
            api.decode, problem.q, layout=problem.layout, softmax_scale=problem.softmax_scale, backend=backend
        )

        def layer(cache: KVCache) -> Tensor:
            if not two_calls:
                return decode(cache, new=(kv, slots))
            api.append(cache, kv, slots, backend=backend)
            return decode(cache)

        return [partial(layer, _copy(problem.cache)) for _ in range(self.layers)]

    def recorded(self, layers: list[Layer]) -> Callable[[], list[Tensor]]:
        """Runs all the layers: on a GPU, by replaying one graph.

        They first run with new tokens of NaN, so that no layer can be right without its append.
        """

        def run() -> list[Tensor]:
            return [layer() for layer in layers]

        kv = self.kv.clone()
        self.kv.fill_(torch.nan)
        try:
            run()
        finally:
            self.kv.copy_(kv)
        return _Graph(run) if kv.is_cuda else run


class _Graph:
    def __init__(self, run: Callable[[], list[Tensor]]) -> None:
        self.run, self.graph = run, torch.cuda.CUDAGraph()  # `run` keeps the memory that the graph reads
        # A capture that fails would leave its own stream current.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph):
            self.outs = run()

    def __call__(self) -> list[Tensor]:
        self.graph.replay()
        return self.outs


def _copy(cache: KVCache) -> KVCache:
    data, scales, rope = (
        None if x is None else x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in cache.tensors
    )
    assert data is not None
    return KVCache(data, cache.format, scales=scales, rope=rope, latent=cache.latent)
