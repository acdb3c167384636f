"""A call with `extra`: a launch over each cache, and a merge of their results."""

from dataclasses import replace

import torch

from ..backends.contract import Backend, Call, Launch, Sizes, Spec
from .checks import over_extra


def parts_of(spec: Spec) -> tuple[Spec, ...]:
    """The specs that a back end has to run. With `extra`, they write to memory of ours."""
    if spec.extra is None:
        return (spec,)
    options = spec.options | {"return_lse"}
    return replace(spec, options=options, unaligned=spec.extra.unaligned, extra=None), spec.extra


class Joined:
    """A `Launcher`."""

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self.backend, self.spec = backend, spec
        self.parts = [(part, backend.build(part)) for part in parts_of(spec)]
        self.row_bytes = spec.pool.widths.latent * spec.out_dtype.itemsize

    def _batch(self, sizes: Sizes) -> int:
        return sizes.queries // self.spec.q_len if self.spec.q_len else sizes.requests

    def _sizes(self, part: Spec, sizes: Sizes) -> Sizes:
        requests = sizes.queries if part.mode == "slots" else self._batch(sizes)
        query = self.row_bytes * part.heads
        return sizes._replace(requests=requests or 1, out=(query * part.q_len, query, self.row_bytes))

    def bind(self, sizes: Sizes) -> Launch:
        near, far = (launcher.bind(self._sizes(part, sizes)) for part, launcher in self.parts)
        packed, merge = not self.spec.q_len, self.backend.merge

        def launch(call: Call) -> None:
            out = call.out
            assert out is not None
            outs, lses = out.new_empty(2, *out.shape), out.new_empty(2, *out.shape[:-1], dtype=torch.float32)
            if packed:
                lses.fill_(torch.inf)  # which no launch writes: it stays in the rows of no request
            near(replace(call, return_lse=True, extra=None, out=outs[0], lse=lses[0]))
            far(replace(over_extra(call), out=outs[1], lse=lses[1]))
            merged = out if out.is_contiguous() and not packed else torch.empty_like(outs[0])
            lse = torch.empty_like(lses[0]) if call.lse is None else call.lse
            merge(outs.flatten(1, -2), lses.flatten(1), merged.flatten(0, -2), lse.flatten())
            if merged is not out:
                out.copy_(out.where(lses[0].isposinf()[..., None], merged) if packed else merged)

        return torch.no_grad()(launch)

    def scratch_bytes(self, sizes: Sizes) -> int:
        """The launches' own, and at most four results with their LSEs."""
        results = 4 * sizes.queries * self.spec.heads * (self.row_bytes + torch.float32.itemsize)
        return results + sum(
            launcher.scratch_bytes(self._sizes(part, sizes)) for part, launcher in self.parts
        )

    def summary(self, sizes: Sizes) -> str:
        near, far = (launcher.summary(self._sizes(part, sizes)) for part, launcher in self.parts)
        return f"{near}; then for extra, {far}; then a merge"

    def warm_up(self, sizes: Sizes) -> None:
        for part, launcher in self.parts:
            launcher.warm_up(self._sizes(part, sizes))
        outs = torch.zeros(
            3, 1, self.spec.pool.widths.latent, dtype=self.spec.out_dtype, device=self.spec.device
        )
        lses = outs.new_zeros(3, 1, dtype=torch.float32)
        self.backend.merge(outs[:2], lses[:2], outs[2].clone(), lses[2].clone())
