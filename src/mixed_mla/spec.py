"""The static facts of a decode call, checked once for each distinct call."""

import math
import numbers
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from .cache import Pool, addressable
from .facts import Facts, Raw
from .formats import LATENT, ROTARY, WIDTH
from .layouts import Addressing, check_indptr

FP8_QUERIES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LARGEST_SCALE = 3e38  # of the softmax: kernels take it as a float32

Values = Tensor | tuple[Tensor, Tensor] | list[Tensor]  # 576 wide, or a (latent, rotary) pair


@dataclass(frozen=True)
class Spec:
    pool: Pool
    layout: Addressing
    q: Facts  # 576 wide, or 512 beside q_rope
    q_rope: Facts | None
    q_indptr: Facts | None
    q_scale: Facts | None
    out: Facts  # the caller's, or a contiguous one
    causal: bool
    return_lse: bool
    batch_invariant: bool

    @property
    def options(self) -> set[str]:
        """Those that the call uses: every field that is set, but for the four that every call has."""
        return {name for name, value in vars(self).items() if value} - {"pool", "layout", "q", "out"}

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def q_len(self) -> int:
        """Queries in each request. A packed q has no such number: see q_indptr."""
        return self.q.shape[1] if self.q.ndim == 4 else 1

    @property
    def queries(self) -> int:
        """In all requests together."""
        return math.prod(self.q.shape[:-2])

    @property
    def requests(self) -> int:
        """Under Sparse, each query is one. An empty call is planned as one, and never launched."""
        return max(self.queries if self.layout.kind == "sparse" else self.layout.batch, 1)

    @property
    def shares(self) -> str:
        """How the tokens are divided, in words."""
        return "whole requests" if self.batch_invariant else "equal shares of the tokens"

    def row_strides(self, facts: Facts) -> tuple[int, int, int]:
        """Bytes from request to request, query to query and head to head, in q, q_rope or out."""
        if facts.ndim == 4:
            return facts.strides[0], facts.strides[1], facts.strides[2]
        outer, head = facts.strides[:2]
        return (0, outer, head) if self.q_indptr else (outer, 0, head)


def unpair(name: str, values: Values) -> tuple[Tensor, Tensor | None]:
    if isinstance(values, Tensor):
        return values, None
    if isinstance(values, tuple | list) and len(values) == 2 and all(isinstance(x, Tensor) for x in values):
        return values[0], values[1]
    raise TypeError(f"{name} is a {type(values).__name__}; expected a tensor or a (latent, rotary) pair.")


def checked_scale(softmax_scale: float) -> float:
    if not isinstance(softmax_scale, numbers.Real):
        raise TypeError(f"softmax_scale is a {type(softmax_scale).__name__}; expected a float.")
    if not -LARGEST_SCALE < softmax_scale < LARGEST_SCALE:
        raise ValueError(f"softmax_scale is {softmax_scale}; expected a finite number.")
    return float(softmax_scale)


def check_width(values: Facts, rotary: Facts | None) -> None:
    """For q, and for the tokens to append."""
    if rotary is None:
        if values.shape[-1:] != (WIDTH,):
            raise values.wrong_shape(
                f"a last axis of {WIDTH} ({LATENT} latent + {ROTARY} rotary), or a (latent, rotary) pair"
            )
    else:
        if values.shape[-1:] != (LATENT,):
            raise values.wrong_shape(f"a last axis of {LATENT} in the first of a (latent, rotary) pair")
        if rotary.shape != (*values.shape[:-1], ROTARY):
            raise rotary.wrong_shape((*values.shape[:-1], ROTARY))
        rotary.expect_dtype([values.dtype], ", like the latent part")
        rotary.expect_beside(values)
        rotary.expect_dense_rows()
    values.expect_dense_rows()


def result_dtype(q_dtype: torch.dtype, format: str) -> torch.dtype:
    if q_dtype not in FP8_QUERIES:
        return q_dtype
    return torch.float16 if format == "fp16" else torch.bfloat16


def _check_query(q: Facts, q_rope: Facts | None, q_scale: Facts | None, pool: Pool) -> None:
    if q.ndim not in (3, 4) or q.shape[-2] == 0:
        raise q.wrong_shape(f"[batch, heads, {WIDTH}] or [batch, q_len, heads, {WIDTH}], with a head or more")
    check_width(q, q_rope)
    q.expect_at_most(math.prod(q.shape[:-1]), "rows")
    q.expect_beside(pool.data._replace(name="cache"))
    q.expect_dtype(pool.format.queries + FP8_QUERIES, f" with a cache in format {pool.format.name!r}")
    if (q.dtype in FP8_QUERIES) != (q_scale is not None):
        raise ValueError(f"q has dtype {q.dtype}: q_scale goes with an fp8 q, always and only.")
    if q_scale:
        q_scale.expect_dtype([torch.float32])
        q_scale.expect_beside(q)
        if q_scale.shape not in ((), (1,)):
            raise q_scale.wrong_shape("() or (1,)")


def _check_requests(q: Facts, q_indptr: Facts | None, layout: Addressing) -> None:
    layout.tensors[0]._replace(name=f"layout's {layout.tensors[0].name}").expect_beside(q)
    name, batch = "q", q.shape[0]
    if q_indptr:
        if layout.kind == "sparse":
            raise ValueError(
                "q_indptr does not go with Sparse. Leave it out, and give indices as [tokens, k]."
            )
        if q.ndim != 3:
            raise q.wrong_shape(f"[tokens, heads, {WIDTH}] with q_indptr")
        q_indptr.expect_beside(q)
        name, batch = "q_indptr", check_indptr(q_indptr)
    if batch != layout.batch:
        raise ValueError(f"{name} has a batch of {batch} requests, but layout has {layout.batch}.")
    if layout.kind == "sparse" and layout.indices:
        q_len = q.shape[1] if q.ndim == 4 else 1
        if math.prod(layout.indices.shape[1:-1]) != q_len:
            raise layout.indices.wrong_shape(f"({batch}, {q_len}, k), a list for each query in q")


def _check_out(given: Facts | None, q: Facts, pool: Pool) -> Facts:
    shape, dtype = (*q.shape[:-1], LATENT), result_dtype(q.dtype, pool.format.name)
    if given is None:
        return Facts.of("out", torch.empty(shape, dtype=dtype, device="meta"))._replace(device=q.device)
    if given.shape != shape:
        raise given.wrong_shape(shape)
    given.expect_dtype([dtype])
    given.expect_beside(q)
    given.expect_dense_rows()
    given.expect_writable()
    return given


def describe(
    pool: Pool,
    layout: Addressing,
    raw_q: Raw,
    raw_rope: Raw,
    raw_indptr: Raw,
    raw_scale: Raw,
    raw_out: Raw,
    causal: bool,
    return_lse: bool,
    batch_invariant: bool,
) -> Spec:
    for name, flag in ("causal", causal), ("return_lse", return_lse), ("batch_invariant", batch_invariant):
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; expected True or False.")
    raws = raw_q, raw_rope, raw_indptr, raw_scale, raw_out
    return _describe(pool, layout, raws, causal, return_lse, batch_invariant)


@lru_cache(maxsize=1024)
def _describe(
    pool: Pool,
    layout: Addressing,
    raws: tuple[Raw, ...],
    causal: bool,
    return_lse: bool,
    batch_invariant: bool,
) -> Spec:
    raw_q, raw_rope, raw_indptr, raw_scale, raw_out = raws
    q, q_rope = Facts.required("q", raw_q), Facts.optional("q's rotary part", raw_rope)
    q_indptr, q_scale = Facts.optional("q_indptr", raw_indptr), Facts.optional("q_scale", raw_scale)
    _check_query(q, q_rope, q_scale, addressable(pool))
    _check_requests(q, q_indptr, layout)
    out = _check_out(Facts.optional("out", raw_out), q, pool)
    return Spec(pool, layout, q, q_rope, q_indptr, q_scale, out, causal, return_lse, batch_invariant)
