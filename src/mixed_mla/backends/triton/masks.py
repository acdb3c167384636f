"""Which of a tile's tokens each query row sees."""

import triton
import triton.language as tl

from .arguments import Options, Sizes, pointer, quotient
from .rows import Split
from .schedule import MAX_LENGTH, Request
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
def hide_by_triangle(
    s: Sizes,
    split: Split,
    scores: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    seen: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The request's first query sees `seen` tokens, and each later one sees one more."""
    later = quotient(split.first_row + tl.arange(0, C.rows), s.heads)
    ends = tl.minimum(seen + tl.minimum(later, MAX_LENGTH - 1), stop) - first
    return tl.where(tl.arange(0, C.tokens)[None, :] < ends[:, None], scores, float("-inf"))


@triton.jit
def hide_by_mask(
    o: Options, s: Sizes, split: Split, scores: tl.tensor,
    first: tl.tensor, stop: tl.tensor, seen: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mask has a column for each token after the first `seen`.

    It is read a query at a time: a load as large as the scores would pull the whole softmax into its layout.
    """
    tokens, queries = (
        first + tl.arange(0, C.tokens),
        quotient(split.first_row + tl.arange(0, C.rows), s.heads),
    )
    scores = tl.where(tokens[None, :] < stop, scores, float("-inf"))
    own = pointer(o.mask + split.entry.to(tl.int64) * o.mask_entry, tl.int8)
    cells, drafts = own + (tokens - seen).to(tl.int64) * o.mask_token, (tokens >= seen) & (tokens < stop)
    last_row = split.first_row + split.rows - 1
    for query in range(quotient(split.first_row, s.heads), quotient(last_row, s.heads) + 1):
        hidden = tl.load(cells + query * o.mask_query, drafts, 1) == 0
        scores = tl.where((queries == query)[:, None] & hidden[None, :], float("-inf"), scores)
    return scores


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
            scores = hide_by_mask(o, s, split, scores, first, stop, seen, C)
        else:
            scores = hide_by_triangle(s, split, scores, first, stop, seen, C)
        scores = tl.where(place.bad if C.runs else place.bad[None, :], float("nan"), scores)
    return scores
