"""From checked arguments to a launch."""

from .. import contract
from ..contract import Spec
from ..triton.binding import Binder
from ..triton.division import programs_of
from ..triton.shapes import ROWS
from . import plan
from .formats import READERS
from .shapes import SPAN, Variant


def variant_of(spec: Spec) -> Variant:
    runs = spec.mode == "contiguous" or spec.pool.page_size % SPAN.value == 0
    return Variant(READERS[spec.pool.format.name], spec.mode, runs)


class Launcher(Binder):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, plan, [variant_of(spec)])

    def summary(self, sizes: contract.Sizes) -> str:
        variant = self.shape_for(sizes)
        own = self.own_sizes(variant, sizes)
        return (
            f"{variant.format.name} on gfx950, addressing by {variant.mode}, tiles of {variant.tokens} "
            f"tokens by {ROWS.value} query rows; {programs_of(own)} programs in crews of "
            f"{own.planned.size.value} take {self.spec.shares}"
            f"{'' if variant.runs else ', and look up each token'}"
        )
