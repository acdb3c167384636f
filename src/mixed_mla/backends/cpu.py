"""The CPU back end: float32 torch operations over a chunk of tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..cache import KVCache, Pool
from ..data.host import BadValue, Request, locate, read, requests
from .contract import LARGEST_SINK, Call, Launch, Serves, Sizes, Spec, Transfer

SERVES = Serves(
    formats=(
        *("bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "fp8_v4"),
        *("int6", "mxfp4", "mxfp4_16"),
    ),
    widths=None,
    layouts=("ragged", "paged", "page_list", "page_list_last", "sparse"),
    queries=(torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    options=("q_rope", "q_indptr", "q_scale", "causal", "return_lse", "batch_invariant", "sinks", "mask"),
)
CHUNK = 1024  # tokens: 2.4 MB in float32, which stays in a core's cache between the two products


def unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes CPU tensors, and these are on {device}"


def declines(pool: Pool, spec: Spec | None) -> str | None:
    return None


def _hidden(call: Call, request: Request, q_len: int, begin: int, count: int) -> Tensor | None:
    """Which of `count` tokens from `begin` each query cannot see."""
    drafts = torch.arange(begin, begin + count, device="cpu") - (request.length - q_len)
    if call.mask is not None:
        return ~call.mask[request.number][:, drafts.clamp(min=0)] & (drafts >= 0)
    return drafts > torch.arange(q_len, device="cpu")[:, None] if call.causal and q_len > 1 else None


def _attend(q: Tensor, call: Call, request: Request) -> tuple[Tensor, Tensor]:
    """`q` is `[q_len, heads, width]`, already scaled."""
    cache = call.cache
    latent = cache._pool.widths.latent
    peak = q.new_full((*q.shape[:2], 1), torch.finfo(q.dtype).min)
    # In float32, a sum over very many chunks would drift.
    total, out = (q.new_zeros(*q.shape[:2], width, dtype=torch.float64) for width in (1, latent))
    if call.sinks is not None:
        sinks = call.sinks.clamp(max=LARGEST_SINK)[:, None]
        peak = peak.maximum(sinks)
        total += (sinks - peak).exp()
    for begin, slots in request.chunks(CHUNK):
        if len(slots) == 0:
            continue
        keys = read(cache, slots, q.dtype)
        scores = q @ keys.T
        if (hidden := _hidden(call, request, len(q), begin, len(keys))) is not None:
            scores.masked_fill_(hidden[:, None], -torch.inf)
        new_peak = peak.maximum(scores.amax(-1, keepdim=True))
        decay, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
        peak, total = new_peak, total * decay + weights.sum(-1, keepdim=True)
        out = out * decay + weights @ keys[:, :latent]
    return out / total.clamp(min=1), (peak + total.log())[..., 0]


def _working_dtype() -> torch.dtype:
    """float32, unless `torch.set_float32_matmul_precision` lets its products round to fewer bits."""
    exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return torch.float32 if exact else torch.float64


@torch.no_grad()
def _decode(call: Call) -> None:
    assert call.out is not None
    scale = call.softmax_scale * (1 if call.q_scale is None else call.q_scale.item())
    parts, dtype = (call.q,) if call.q_rope is None else (call.q, call.q_rope), _working_dtype()
    with torch.autocast("cpu", enabled=False):  # as a decorator, it would share state among threads
        for request in requests(call.q, call.q_indptr, call.cache, call.layout):
            result: tuple[Tensor | float, ...] = 0.0, -torch.inf
            if request.length or request.fault or call.sinks is not None:
                query = torch.cat([part[request.rows].to(dtype) for part in parts], -1)
                try:
                    result = _attend(query * scale, call, request)
                except BadValue:
                    result = torch.nan, torch.nan
            call.out[request.rows] = result[0]
            if call.lse is not None:
                call.lse[request.rows] = result[1]


class Launcher:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def bind(self, sizes: Sizes) -> Launch:
        return _decode

    def scratch_bytes(self, sizes: Sizes) -> int:
        """A chunk's bytes, their table indices, their values and the last chunk's; then scores and sums."""
        widths, rows = self.spec.pool.widths, self.spec.heads * (self.spec.q_len or sizes.queries)
        return 4 * (4 * CHUNK * widths.total + rows * (4 * CHUNK + 8 * widths.latent + 2 * widths.total))

    def summary(self, sizes: Sizes) -> str:
        return f"float32, in chunks of {CHUNK} tokens"

    def warm_up(self, sizes: Sizes) -> None:
        """Nothing is compiled."""


build = Launcher


def _chunks(count: int, slots: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    for begin in range(0, count, CHUNK):
        span = slice(begin, min(begin + CHUNK, count))
        yield span, torch.arange(span.start, span.stop, device="cpu") if slots is None else slots[span].long()


@torch.no_grad()
def _append(cache: KVCache, latent: Tensor, rotary: Tensor | None, slots: Tensor | None) -> None:
    pool, (data, scales, rope) = cache._pool, cache._planes
    if slots is not None and len(bad := slots[(slots < -1) | (slots >= pool.slots)]):
        raise ValueError(
            f"slots holds {bad[0].item()}; expected -1, or one of the cache's {pool.slots} slots."
        )
    for span, own in _chunks(len(latent), slots):
        values = latent[span] if rotary is None else torch.cat([latent[span], rotary[span]], 1)
        values, own = values[own >= 0].float(), own[own >= 0]
        tokens, block_scales = pool.format.encode(values, scales)
        cut = data.shape[-1] * data.dtype.itemsize
        data.view(torch.uint8)[locate(data, own)] = tokens[:, :cut]
        if rope is not None and rope.numel():
            rope.view(torch.uint8)[locate(rope, own)] = tokens[:, cut:]
        if scales is not None and block_scales is not None:
            scales.view(torch.uint8)[..., : pool.format.scale_bytes][locate(scales, own)] = block_scales


@torch.no_grad()
def _gather(cache: KVCache, out: Tensor, _: Tensor | None, slots: Tensor | None) -> None:
    for span, own in _chunks(len(out), slots):
        real = (own >= 0) & (own < cache._pool.slots)
        out[span] = torch.where(own == -1, 0, torch.nan)[:, None]
        out[span][real] = read(cache, own[real], torch.float32).to(out.dtype)


def build_append(pool: Pool, dtype: torch.dtype) -> Transfer:
    return _append


def build_gather(pool: Pool, dtype: torch.dtype) -> Transfer:
    return _gather


@torch.no_grad()
def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    lses = lses.masked_fill(lses.isposinf(), -torch.inf)  # as FlashMLA marks an empty part
    terms = outs * lses.softmax(0)[..., None]
    out.copy_(terms.masked_fill_(lses.isneginf()[..., None], 0).sum(0))
    lse.copy_(lses.logsumexp(0))
