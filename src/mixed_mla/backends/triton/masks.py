"""Which of a tile's tokens each query row sees."""

import triton
import triton.language as tl

from .arguments import Options, Sizes, pointer, quotient
from .rows import Split
from .schedule import MAX_LENGTH, Request
from .shapes import ROWS
from .words import Place


@triton.jit
def seen_by_all(s: Sizes, request: Request, C: tl.constexpr) -> tl.tensor:
    """How many leading tokens no mask hides. It is negative if the queries outnumber the tokens."""
    if C.masked:
        seen = request.length - request.q_len
    else:
        seen = tl.where(s.causal != 0, request.length - tl.minimum(request.q_len - 1, MAX_LENGTH), MAX_LENGTH)
    return seen


@triton.jit
def by_triangle(
    s: Sizes, split: Split, first: tl.tensor, stop: tl.tensor, seen: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The request's first query sees `seen` tokens, and each later one sees one more."""
    later = quotient(split.first_row + tl.arange(0, ROWS), s.heads)
    ends = tl.minimum(seen + tl.minimum(later, MAX_LENGTH - 1), stop) - first
    return tl.arange(0, C.tokens)[None, :] < ends[:, None]


@triton.jit
def by_mask(
    o: Options, s: Sizes, split: Split, first: tl.tensor, stop: tl.tensor, seen: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The mask has a column for each token after the first `seen`."""
    query = quotient(split.first_row + tl.minimum(tl.arange(0, ROWS), split.rows - 1), s.heads)
    rows = o.mask + split.entry.to(tl.int64) * o.mask_entry + query.to(tl.int64) * o.mask_query
    tokens = first + tl.arange(0, C.tokens)[None, :]
    cells = pointer(rows, tl.int8)[:, None] + (tokens - seen).to(tl.int64) * o.mask_token
    return (tl.load(cells, (tokens >= seen) & (tokens < stop), 1) != 0) & (tokens < stop)


@triton.jit
def hide_unseen(
    o: Options, s: Sizes, split: Split, scores: tl.tensor, place: Place,
    first: tl.tensor, stop: tl.tensor, seen: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A hidden score is replaced, whatever it was. A bad id gives NaN."""
    if not C.runs:
        scores += tl.where(place.bad, float("nan"), tl.where(place.real, 0.0, float("-inf")))[None, :]
    # The branch also hides the chain of products from AMD's layout pass, which would have every warp compute
    # all the scores.
    if (tl.minimum(seen, stop) - first < C.tokens) | (place.bad if C.runs else False):
        if C.masked:
            visible = by_mask(o, s, split, first, stop, seen, C)
        else:
            visible = by_triangle(s, split, first, stop, seen, C)
        scores = tl.where(visible, scores, float("-inf"))
        scores = tl.where(place.bad if C.runs else place.bad[None, :], float("nan"), scores)
    return scores
