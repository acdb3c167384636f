"""What is measured: the cases of each suite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from .. import formats, testing
from ..layouts import Sparse

Shape = tuple[int, int]  # (batch, length)

FORMATS = ("bf16", "fp8", "mxfp4")  # the leaderboard's
SMALL = ("int6", "mxfp4_16")  # they follow those on its shapes, and in the suite of serving
LEADERBOARD_SHAPES: Sequence[Shape] = list(product((4, 32, 64, 256), (1024, 8192)))
CPU_SHAPES: Sequence[Shape] = list(product((1, 4, 8, 16), (512, 4096)))
CPU_SHRINK = 8  # divides the batches and the lengths of the suites that have their own
LAYERS = 61  # DeepSeek-V3's


def in_fp8(q: Tensor) -> tuple[Tensor, Tensor]:
    """With the scale that just fits it."""
    scale = formats.FORMATS["fp8"].scale_for(q.abs().amax().float().reshape(1))
    return (q.float() / scale).to(torch.float8_e4m3fn), scale


@dataclass(frozen=True)
class Case:
    name: str
    format: str
    batch: int
    length: int
    first_length: int | None = None  # of request 0, where it differs from the others'
    heads: int = 16
    q_len: int = 1
    layout: str = "ragged"
    page_size: int = 1
    baseline: str | None = None  # the name of the case, in the same format, to compare with
    latent: int = formats.LATENT
    rotary: int | None = None  # by default, the format's usual
    extra_length: int = 0  # of each request, in a second cache
    sinks: bool = False
    tree: bool = False  # whether a mask, of a binary tree of drafts, replaces the causal triangle
    fp8_query: bool = False
    first_q_len: int | None = None  # of request 0, in a packed q
    spare_rows: int = 0  # of a packed q, that belong to no request
    empty: int = 0  # requests with no tokens, after the batch's
    holes: int = 0  # at the end of each sparse list
    batch_invariant: bool = False
    busy_sms: int = 0
    layers: int = 0  # of a step, each with an append; all figures are then a layer's
    two_calls: bool = False  # whether a step calls `append`, in place of giving `new`

    @property
    def work(self) -> "Case":
        """Equal for cases that differ only in their numbers' formats, or in how we are called."""
        return replace(self, name="", baseline=None, format="bf16", fp8_query=False, two_calls=False)

    @property
    def encoding(self) -> formats.Format:
        usual = formats.find(self.format).widths
        return formats.sized(self.format, self.latent, usual.rotary if self.rotary is None else self.rotary)

    @property
    def tokens(self) -> int:
        return (
            (self.first_length or self.length)
            + (self.batch - 1) * self.length
            + self.batch * self.extra_length
        )

    @property
    def bytes(self) -> int:
        """Of the cache, values and block scales: what no kernel can avoid reading."""
        return self.tokens * self.encoding.stored_bytes

    @property
    def flops(self) -> int:
        """Of the two products, with no discount for the few scores that a causal mask hides."""
        widths = self.encoding.widths
        more = ((self.first_q_len or self.q_len) - self.q_len) * (self.first_length or self.length)
        return 2 * (self.tokens * self.q_len + more) * self.heads * (widths.total + widths.latent)

    def problem(self, device: torch.device) -> testing.Problem:
        packed = self.first_q_len and [self.first_q_len] + [self.q_len] * (self.batch + self.empty - 1)
        make = partial(
            testing.make_problem,
            self.format,
            heads=self.heads,
            q_len=packed or (self.q_len if self.q_len > 1 else None),
            layout=self.layout,
            page_size=self.page_size,
            device=device,
            latent=self.latent,
            rotary=self.rotary,
        )
        lengths = [self.first_length or self.length] + [self.length] * (self.batch - 1)
        problem = make([length + self.holes for length in lengths] + [0] * self.empty)
        if self.holes:
            cast(Sparse, problem.layout).indices[..., -self.holes :] = -1
            problem.slots = [own[: -self.holes] for own in problem.slots]
        if self.spare_rows:
            problem.q = torch.cat([problem.q, problem.q[:1].expand(self.spare_rows, -1, -1)])
        if self.fp8_query:
            problem.q, problem.q_scale = in_fp8(problem.q)
        if self.extra_length:
            problem.extra = make([self.extra_length] * self.batch, seed=1)
        if self.sinks:
            problem.sinks = torch.linspace(0, 8, self.heads, device=device)
        if self.tree:
            seen = torch.eye(self.q_len, dtype=torch.bool, device=device)
            for draft in range(1, self.q_len):
                seen[draft] |= seen[(draft - 1) // 2]
            problem.mask = seen.repeat(self.batch, 1, 1)
        return problem


def leaderboard(shapes: Sequence[Shape], chosen: Sequence[str] | None) -> list[Case]:
    """Even lengths in contiguous slots, with 16 heads."""
    return [
        Case(f"{batch} x {length}", format, batch, length)
        for format in chosen or (*FORMATS, *SMALL)
        for batch, length in shapes
    ]


def _dense(format: str, shrink: int) -> list[Case]:
    paged = partial(Case, format=format, layout="paged", page_size=64)
    batch, length = 64 // shrink, 8192 // shrink
    long, short = 131072 // shrink, 1024 // shrink
    even = (long + (batch - 1) * short) // batch
    rows = partial(paged, batch=128 // shrink, length=4096 // shrink, baseline="16 heads")
    cases = [
        Case("contiguous", format, batch, length, baseline="contiguous"),
        paged("page size 64", batch=batch, length=length, baseline="contiguous"),
        paged("page size 1", batch=batch, length=length, page_size=1, baseline="contiguous"),
        paged("even", batch=batch, length=even, baseline="even"),
        paged("skewed", batch=batch, length=short, first_length=long, baseline="even"),
        *(rows(f"{heads} heads", heads=heads) for heads in (16, 32, 64, 128)),
        *(rows(f"16 heads, q_len {q_len}", q_len=q_len) for q_len in (2, 4)),
        rows("128 heads, q_len 2", heads=128, q_len=2),
    ]
    if format == "fp8":
        cases += [rows(f"fp8 q, {heads} heads", heads=heads, fp8_query=True) for heads in (64, 128)]
        cases += [rows("fp8 q, 128, q_len 2", heads=128, q_len=2, fp8_query=True)]
    return cases


def _sparse(format: str, shrink: int) -> Case:
    batch, k = 128 // shrink, 2048 // shrink
    return Case(f"sparse top-{k}", format, batch, k, heads=128, layout="sparse", page_size=64)


def serving(chosen: Sequence[str] | None, shrink: int = 1) -> list[Case]:
    """Paging, skew, more query rows and top-k. By default top-k also runs in DeepSeek-V3.2's own format."""
    names = chosen or (*FORMATS, *SMALL)
    cases = [case for format in names for case in (*_dense(format, shrink), _sparse(format, shrink))]
    return cases if chosen else [*cases, _sparse("fp8_block", shrink)]


def _widths(format: str, shrink: int) -> Iterator[Case]:
    """The usual ones first."""
    held = sorted(formats.find(format).holds, reverse=True)
    names = ["{} + {}".format(*widths) for widths in held]
    paged = partial(Case, format=format, layout="paged", page_size=64, baseline=names[0])
    for name, (latent, rotary) in zip(names, held, strict=True):
        yield paged(name, batch=256 // shrink, length=8192 // shrink, latent=latent, rotary=rotary)


def _drafts(format: str, shrink: int) -> list[Case]:
    sizes = format, 64 // shrink, 4096 // shrink
    case = partial(Case, q_len=4, layout="paged", page_size=64, baseline="4 drafts")
    return [
        case("4 drafts", *sizes),
        case("as a tree", *sizes, tree=True),
        case("with sinks", *sizes, sinks=True),
    ]


def _deepseek_v4(shrink: int) -> Iterator[Case]:
    """A window of tokens and the top k of the compressed ones, with sinks."""
    case = partial(Case, layout="sparse", page_size=64, sinks=True)
    for q_len, heads, k in product((1, 2), (64, 128), (512 // shrink, 1024 // shrink)):
        name = f"{q_len} x {heads}, top-{k}"
        yield case(name, "fp8_v4", 128 // shrink, 128 // shrink, heads=heads, q_len=q_len, extra_length=k)


def models(chosen: Sequence[str] | None, shrink: int = 1) -> list[Case]:
    """Every width, tree drafts and sinks; and DeepSeek-V4's decode, in its own format."""
    cases: list[Case] = []
    for format in chosen or (*FORMATS, "fp8_v4"):
        cases += (
            _deepseek_v4(shrink)
            if format == "fp8_v4"
            else (*_widths(format, shrink), *_drafts(format, shrink))
        )
    return cases


def _beside(first: Case, changes: dict[str, dict[str, Any]]) -> list[Case]:
    """A baseline, and the cases that differ from it so."""
    first = replace(first, baseline=first.name)
    return [first, *(replace(first, name=name, **change) for name, change in changes.items())]


def _cliffs(format: str, shrink: int) -> Iterator[Case]:
    paged = partial(Case, format=format, layout="paged", page_size=64)
    batch, spare, empty, k = 64 // shrink, 192 // shrink, 248 // shrink, 2048 // shrink
    yield from _beside(
        paged("packed, all q_len 1", batch=batch, length=4096 // shrink, heads=128, first_q_len=1),
        {"one of q_len 2": {"first_q_len": 2}, f"{spare} rows of no request": {"spare_rows": spare}},
    )
    yield from _beside(
        paged("no padding", batch=max(8 // shrink, 1), length=8192 // shrink, heads=128),
        {f"{empty} empty requests": {"empty": empty}},
    )
    yield from _beside(
        paged("one long request", batch=1, length=131072 // shrink),
        {"batch_invariant": {"batch_invariant": True}},
    )
    yield from _beside(_sparse(format, shrink), {"15/16 of it -1": {"length": k // 16, "holes": k - k // 16}})
    yield from _beside(paged("alone", batch=batch, length=8192 // shrink), {"6 busy SMs": {"busy_sms": 6}})


def cliffs(chosen: Sequence[str] | None, shrink: int = 1) -> list[Case]:
    """What engines do that should cost little, each after the call without it. By default in fp8."""
    return [case for format in chosen or ("fp8",) for case in _cliffs(format, shrink)]


def step(chosen: Sequence[str] | None, shrink: int = 1) -> list[Case]:
    """An append and a decode in each layer, at the small sizes where launches count."""
    paged = partial(Case, length=1024 // shrink, layout="paged", page_size=64, layers=-(-LAYERS // shrink))
    cases: list[Case] = []
    for format, batch in product(chosen or FORMATS, (4, 32)):
        first = paged(f"batch {batch}, new=", format, batch)
        cases += _beside(first, {f"batch {batch}, two calls": {"two_calls": True}})
    return cases


# Beside the leaderboard's, whose shapes can be chosen.
SUITES = {"serving": serving, "models": models, "cliffs": cliffs, "step": step}
