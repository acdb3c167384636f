"""Who reads which tokens. The grid depends on shapes and the SM count alone; the lengths are read here.

A request's rows are its queries times its heads, and a program takes `C.rows` of them. A worker is a crew of
neighbouring programs, which take different rows over the same tokens, and so share one read from memory.
A request with more rows than a crew holds takes several passes. Passes lie on a line, a step for each tile
and one more for the query and the output, and every worker takes an equal share of the line. But a share
that straddles two requests pays for a second query and partial. So when that is nearly as well balanced,
each request gets a team of workers to itself.

The host knows only the average request of a packed q. If most have fewer rows, much of a crew that is planned
for it would idle, and so the programs may form crews for one query instead.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Crews, IndexStrides, Sizes, Tensors, pointer, quotient, uniform

MAX_LENGTH = tl.constexpr(2**30)
SURVEY = tl.constexpr(256)  # requests that are read at once
STRADDLE = tl.constexpr(4)  # what straddling costs, in steps
REREADING = tl.constexpr(17 / 16)  # what a step of small crews is taken to cost, in steps of planned ones
TOO_MANY = tl.constexpr(2**22)  # steps for a team; below this, a survey's sum fits an int32


class Request(NamedTuple):
    """Whatever the tensors hold, its ranges lie inside them."""

    entry: Any  # with the next two, its place in q
    first_query: Any
    q_len: Any
    first: Any  # its first slot, or the first index of its pages
    length: Any
    bad: Any  # a value was out of range: it has no tokens, and gets NaN


@triton.jit
def load_index(address: tl.tensor, strides: IndexStrides, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """An int32 or int64. One that does not fit an int32 becomes -2, which is valid nowhere."""
    words = pointer(
        address + outer.to(tl.int64) * strides.outer + inner.to(tl.int64) * strides.inner, tl.int32
    )
    low, high = tl.load(words, strides.size > 0, 0), tl.load(words + 1, strides.size > 4, 0)
    return tl.where((strides.size > 4) & (high != low >> 31), -2, low)


@triton.jit
def read_request(t: Tensors, s: Sizes, number: tl.tensor, C: tl.constexpr) -> Request:
    """`number` may be a vector."""
    zero = number * 0
    if C.mode == "slots":
        entry, first_query, q_len = number // s.q_len, number % s.q_len, zero + 1
        first, end = zero, zero + s.list_length
        given = load_index(t.lengths, s.lengths, entry, first_query)
    else:
        entry, given = number, load_index(t.lengths, s.lengths, number, zero)
        first, end = (
            load_index(t.indptr, s.indptr, number, zero),
            load_index(t.indptr, s.indptr, number + 1, zero),
        )
        first_query = load_index(t.q_indptr, s.q_indptr, number, zero)
        end_query = load_index(t.q_indptr, s.q_indptr, number + 1, zero) + s.q_len
        end = tl.where(s.indptr.size > 0, end, s.list_length)
        inside = (first_query >= 0) & (first_query <= end_query) & (end_query <= s.queries)
        q_len = tl.where(inside, end_query - first_query, 0)

    bad = (first < 0) | (end < first) | (end > (s.slots if C.mode == "contiguous" else s.list_length))
    room = end.to(tl.int64) - first
    if C.mode == "pages":
        room *= s.page_size.value
    length = tl.where(s.lengths.size > 0, given, room)
    if C.mode == "pages":
        whole = tl.where(room == 0, 0, tl.where(given < 0, -1, room - s.page_size.value + given))
        length = tl.where(s.last_page != 0, whole, length)
    bad |= (length < 0) | (length > room) | (length > MAX_LENGTH)
    return Request(entry, first_query, q_len, first, tl.where(bad, 0, length).to(tl.int32), bad)


@triton.jit
def tiles_of(request: Request, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.maximum(request.length, 1), C.tokens)


@triton.jit
def read_requests(t: Tensors, s: Sizes, base: tl.tensor, numbers: tl.tensor, C: tl.constexpr) -> Request:
    """Those from `base` on. The last is repeated."""
    return read_request(t, s, base + tl.minimum(numbers, s.requests - 1 - base), C)


@triton.jit
def passes_of(s: Sizes, crews: Crews, request: Request, C: tl.constexpr) -> tl.tensor:
    programs = tl.cdiv((request.q_len * s.heads.value).to(tl.uint32), C.rows).to(tl.int32)
    passes = quotient(programs + crews.size.value - 1, crews.size)
    return (tl.where(request.length > 0, passes, 0) if C.fills_empty else passes).to(tl.int64)


@triton.jit
def survey(
    t: Tensors, s: Sizes, crews: Crews, base: tl.tensor, numbers: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The steps of the requests from `base` on."""
    requests = read_requests(t, s, base, numbers, C)
    steps = passes_of(s, crews, requests, C) * (1 + tiles_of(requests, C))
    return tl.where(numbers < s.requests - base, steps, 0)


@triton.jit
def choose_crews(t: Tensors, s: Sizes, numbers: tl.tensor, C: tl.constexpr) -> Crews:
    """The planned ones, unless small ones would have a shorter share, for all that they read more often."""
    crews = s.planned
    if s.small.size.value < s.planned.size.value:
        planned, small = tl.zeros_like(numbers).to(tl.int64), tl.zeros_like(numbers).to(tl.int64)
        for block in range((s.requests - 1) // SURVEY + 1):
            planned += survey(t, s, s.planned, block * SURVEY, numbers, C)
            small += survey(t, s, s.small, block * SURVEY, numbers, C)
        step = tl.where(s.small.size.value == 1, C.lone_step, 1.0) * REREADING
        cost = small.to(tl.float32) * (step * s.planned.workers)
        if uniform((tl.sum(cost - planned.to(tl.float32) * s.small.workers) < 0).to(tl.int32), C) != 0:
            crews = s.small
    return crews


@triton.jit
def join_line(
    t: Tensors,
    s: Sizes,
    crews: Crews,
    worker: tl.tensor,
    steps: tl.tensor,
    numbers: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """`steps` is the first survey."""
    total = tl.sum(steps)
    for block in range(1, (s.requests - 1) // SURVEY + 1):
        total += tl.sum(survey(t, s, crews, block * SURVEY, numbers, C))
    share = tl.maximum(tl.cdiv(total, crews.workers), 1)

    at, searching = total * 0, worker * share < total
    number = tl.where(searching, 0, s.requests)
    while searching:
        before = at + tl.cumsum(steps) <= worker * share
        passed = tl.sum(before.to(tl.int32))
        at, number = at + tl.sum(tl.where(before, steps, 0)), number + passed
        searching = passed == SURVEY
        if searching:
            steps = survey(t, s, crews, number, numbers, C)
    return share, at, number, s.requests


@triton.jit
def find_share(
    t: Tensors, s: Sizes, crews: Crews, worker: tl.tensor, numbers: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The steps in a share, the place of the worker's first request, and the range of its requests.

    Last comes how many of the first SURVEY requests take a step. `numbers` counts up to SURVEY. The caller
    makes it, since in Gluon that takes a layout.
    """
    steps = survey(t, s, crews, worker * 0, numbers, C)
    capped, takes = tl.minimum(steps, TOO_MANY).to(tl.int32), (steps > 0).to(tl.int32)
    longest = tl.maximum(tl.max(capped) - 1, 1)  # a team drops the last step
    both = tl.sum(capped.to(tl.int64) << 32 | takes)  # one reduction costs less than two
    total, busy = (both >> 32).to(tl.int32), both.to(tl.int32)
    each = tl.cdiv(longest, tl.maximum(crews.workers // tl.maximum(busy, 1), 1))
    balanced = (each - STRADDLE).to(tl.int64) * crews.workers <= total + total // 16
    if balanced & (busy <= crews.workers) & (s.requests <= SURVEY) & (longest < TOO_MANY - 1):
        team = tl.cdiv(longest, each)  # in a small problem, the first programs to start have all the work
        number = worker // team
        share, at = each.to(tl.int64), (number * team).to(tl.int64) * each
        if busy < s.requests:
            number = tl.sum((tl.cumsum(takes) <= number).to(tl.int32))
        end = tl.minimum(number + 1, s.requests)
    else:
        share, at, number, end = join_line(t, s, crews, worker, steps, numbers, C)
    return [uniform(x, C) for x in (share, at, number, end, busy)]
