"""A call with `lse_without_sinks`, where no one launch serves it: the sinks take their share afterwards."""

from dataclasses import replace

import torch

from ..backends.contract import LARGEST_SINK, Call, Launch, Launcher, Sizes, Spec

OPTION = "lse_without_sinks"


def without_sinks(spec: Spec) -> Spec:
    return replace(spec, options=spec.options - {"sinks", OPTION}) if OPTION in spec.options else spec


class Drained:
    """A `Launcher`, round that of `without_sinks(spec)`."""

    def __init__(self, inner: Launcher, spec: Spec) -> None:
        self.inner, self.spec, self.warm_up = inner, spec, inner.warm_up

    def bind(self, sizes: Sizes) -> Launch:
        attend = self.inner.bind(sizes)

        def launch(call: Call) -> None:
            assert call.out is not None and call.lse is not None and call.sinks is not None
            if not self.spec.q_len:
                call.lse.fill_(torch.inf)  # so the rows of no request keep their values
            attend(replace(call, sinks=None, lse_without_sinks=False))
            # Finite, so that an empty row's zeros do not meet inf - inf.
            sinks = call.sinks.clamp(torch.finfo(torch.float32).min, LARGEST_SINK)
            call.out.mul_((call.lse - sinks).sigmoid_()[..., None])

        return torch.no_grad()(launch)

    def scratch_bytes(self, sizes: Sizes) -> int:
        return (
            self.inner.scratch_bytes(sizes) + (sizes.queries + 1) * self.spec.heads * torch.float32.itemsize
        )

    def summary(self, sizes: Sizes) -> str:
        return f"{self.inner.summary(sizes)}; then a pass for the sinks"
