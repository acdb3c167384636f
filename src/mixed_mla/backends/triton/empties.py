"""Requests with no tokens, such as those that pad a graph. They take no steps on the line."""

import triton
import triton.language as tl

from .arguments import Crews, Options, Sizes, Tensors
from .loop import normalise
from .partials import NO_PEAK
from .rows import RUN, row_offset, split_of, store_lse, store_rows
from .schedule import SURVEY, read_request, survey


@triton.jit
def fill_empty(
    t: Tensors, s: Sizes, o: Options, crews: Crews, worker: tl.tensor, own_row: tl.tensor, C: tl.constexpr
) -> None:
    """The workers take the requests in turn. An empty one gets zeros, or NaN if it is bad."""
    row = tl.arange(0, C.rows)
    for number in range(tl.where(worker < crews.workers, worker, s.requests), s.requests, crews.workers):
        request = read_request(t, s, number, C)
        rows = tl.where(request.length == 0, request.q_len * s.heads.value, 0)
        for first_row in range(own_row, rows, crews.size.value * C.rows):
            split = split_of(request, first_row, rows - first_row, 1, 0, C)
            nothing, real = tl.where(request.bad, float("nan"), 0.0), row < split.rows
            peak, total = tl.full([C.rows], NO_PEAK, tl.float32), tl.zeros([C.rows], tl.float32) + nothing
            store_lse(t, s, split, row, normalise(o, s, split, row, peak, total, 1.0, C)[1], real)
            values = (tl.zeros([C.rows, RUN], tl.float32) + nothing).to(C.result.cell)
            for run in tl.static_range(C.latent // RUN):
                store_rows(t.out + row_offset(s, s.out, split, row), run * RUN, values, real, C)


@triton.jit
def skip_empty(t: Tensors, s: Sizes, crews: Crews, number: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A later request than `number`, with none between them that takes a step."""
    numbers = tl.arange(0, SURVEY)
    idle = tl.min(tl.where(survey(t, s, crews, number, numbers, C) > 0, numbers, SURVEY))
    return number + tl.minimum(idle, s.requests - number)
