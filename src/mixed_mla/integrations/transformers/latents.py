"""The latents of a batch of sequences, in one of our formats."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import api
from ...cache import KVCache
from ...formats import FORMATS, LATENT, ROTARY
from ...layouts import Sparse
from .. import rotation
from . import gradients, ranges
from .picks import slots_of
from .step import Step
from .window import SPARE, Copies

GROWTH, GRANULE = 1.25, 64  # of the room for each sequence


def _at_most_32_bits(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


def _is_frozen(*tensors: Tensor | None) -> bool:
    """What was made in inference mode cannot be written outside it."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return any(x is not None and x.is_inference() for x in tensors)


class Latents:
    """Each sequence has a page of its own. Zeros pad a token to the next widths that the format holds."""

    kv: KVCache  # while there are tokens
    scales: Tensor | None = None  # see `ranges`
    lost: Tensor | None = None
    history: Tensor | None = None  # see `gradients`
    widths: tuple[int, int] | None = None  # of the latent and the rotary part, as they came
    stored = LATENT, ROTARY  # and as `kv` has them. Layers that were saved without this have the default
    dtypes = torch.float32, torch.float32
    window: int | None = None
    copies: Copies | None = None  # while there are a window and tokens. Turned, and without `scales`

    def __init__(self, format: str, rotate: bool, window: int | None = None) -> None:
        self.format, self.rotate, self.window, self.length = FORMATS[format], rotate, window, 0

    def _turn(self, values: Tensor, is_query: bool = False, back: bool = False) -> Tensor:
        return rotation.turn(values, is_query=is_query, back=back) if self.rotate else values

    def _join(self, latent: Tensor, rotary: Tensor, is_query: bool = False) -> Tensor:
        """At the stored widths, turned, and outside autograd's graph."""
        parts = [
            x if x.shape[-1] == n else pad(x, (0, n - x.shape[-1]))
            for x, n in zip((latent, rotary), self.stored, strict=True)
        ]
        values = torch.cat(parts, -1).detach()
        return self._turn(values.to(_at_most_32_bits(values.dtype)), is_query)

    def _allocate(self, batch: int, widths: tuple[int, int], device: torch.device) -> None:
        # A format lists its widths in rising order.
        latent, rotary = next(x for x in self.format.holds if x[0] >= widths[0] and x[1] >= widths[1])
        self.stored, scale = (latent, rotary), 1.0 if self.format.one_scale else None
        self.kv = KVCache.empty(
            batch, GRANULE, self.format.name, scale=scale, device=device, latent=latent, rotary=rotary
        )
        if self.format.one_scale:  # bf16 holds any power of two that float32 does
            self.scales = torch.full(
                (batch, 1, latent + rotary), ranges.FIRST_SCALE, dtype=torch.bfloat16, device=device
            )

    def _change_pages(self, change: Callable[[Tensor], Tensor]) -> None:
        data, scales = change(self.kv.data.view(torch.uint8)).view(self.kv.data.dtype), self.kv.scales
        if scales is not None:
            scales = change(scales) if self.format.scales_apart else scales.to(data.device)
        self.kv = KVCache(data, self.format.name, scales=scales, latent=self.stored[0])

    def _make_room(self, tokens: int) -> None:
        if tokens > (room := self.kv.data.shape[1]):
            more = -(-max(tokens, int(room * GROWTH)) // GRANULE) * GRANULE - room
            self._change_pages(lambda tensor: pad(tensor, (0, 0, 0, more)))
            self.lost = None if self.lost is None else pad(self.lost, (0, more))

    def move(self, change: Callable[[Tensor], Tensor]) -> None:
        """Applies a change of the batch axis, or of the device, to everything that a sequence has."""
        if self.length:
            self._change_pages(change)
            self.scales, self.lost = (None if x is None else change(x) for x in (self.scales, self.lost))
            self.copies = self.copies and Copies(*map(change, self.copies))

    def shorten(self, length: int) -> None:
        if self.copies and 0 < length < self.length:
            self.copies = self.copies.cropped(self.length, length, self._decoded)
        self.length = length

    def clear(self) -> None:
        self.length, self.scales, self.lost, self.history, self.copies = 0, None, None, None, None
        if hasattr(self, "kv"):
            del self.kv

    def append(self, latent: Tensor, rotary: Tensor, step: Step, is_read: bool = True) -> None:
        """`[batch, tokens, width]` each. `is_read` says whether this step reads them back."""
        (batch, count, _), widths = latent.shape, (latent.shape[-1], rotary.shape[-1])
        if not self.length:
            self.clear()
            self._allocate(batch, widths, latent.device)
        elif batch != len(self.kv.data):
            raise ValueError(
                f"past_key_values holds {len(self.kv.data)} sequences, and the input has {batch}."
            )
        elif self.widths not in (None, widths):
            raise ValueError(
                f"past_key_values holds tokens of widths {self.widths}, and the input has {widths}."
            )
        elif _is_frozen(self.kv.data, self.scales, self.lost):
            self.move(Tensor.clone)
        values, end = self._join(latent, rotary), self.length + count
        self._make_room(end)
        if self.window:
            copies = self.copies or Copies.empty(batch, values.shape[2], values.device, step)
            held = min(self.window + SPARE, self.kv.data.shape[1])
            self.copies = copies.appended(values, self.length, held, step)
        if self.lost is None and self.format.name in ranges.LIMITS and values.dtype != self.kv.data.dtype:
            self.lost = values.new_zeros(self.kv.data.shape[:2], dtype=torch.bool)
        if self.lost is not None:
            read = end if is_read else self.length
            values = ranges.fit(self.kv, self.scales, self.lost, values, self.length, read, step)
        api.append(self.kv, values, step.slots(batch, self.kv.data.shape[1], self.length, end, values.device))
        self.length, self.widths, self.dtypes = end, widths, (latent.dtype, rotary.dtype)
        self.history = gradients.history(self.history, latent, rotary)

    def attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        softmax_scale: float,
        step: Step,
        picks: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`[batch, q_len, heads, width]` each, to the mix of latents for each row.

        Args:
            picks: `[batch, q_len, k]`, the places of the tokens that each query sees, in place of the mask.
        """
        q, room = self._join(q_latent, q_rotary, is_query=True), self.kv.data.shape[1]
        if self.scales is not None:
            q = (q * self.scales[:, None]).bfloat16()  # fp16 has not the range
        elif self.copies:
            q = q.bfloat16()
        elif q.dtype not in self.format.queries:
            q = ranges.fp16_query(q, step) if self.format.name == "fp16" else q.to(self.format.queries[0])
        causal, extra = step.causal, None
        if self.copies and self.window:
            layout, copied = self.copies.layouts(self.window, room, q.shape[1], self.length, step, picks)
            tokens = self.copies.tokens if self.scales is None else self.copies.tokens / self.scales
            causal, extra = True, (KVCache(tokens, latent=self.stored[0]), copied)
        elif picks is None:
            layout = step.layout(len(q), room, self.length, q.device)
        else:
            layout = Sparse(slots_of(picks.to(q.device), room, self.length))
        logits = None if sinks is None else sinks.detach().float().contiguous()
        out = api.decode(
            q, self.kv, layout, softmax_scale=softmax_scale, causal=causal, sinks=logits, extra=extra
        )
        if self.scales is not None:
            out = out * self.scales[:, None, :, : self.stored[0]]
        out = self._turn(out.to(q_latent.dtype), back=True)[..., : q_latent.shape[-1]]
        return gradients.barred(out, q_latent, q_rotary, sinks, self.history)

    def _decoded(self, begin: int, end: int) -> Tensor:
        """The encoded tokens from `begin` up to `end`, still turned."""
        (batch, room, _), device = self.kv.data.shape, self.kv.data.device
        dtype = _at_most_32_bits(torch.promote_types(*self.dtypes))
        values = api.dequantize(self.kv, Step().slots(batch, room, begin, end, device), dtype=dtype)
        return values if self.scales is None else values * self.scales

    def read(self, lost_as: float = 0) -> tuple[Tensor, Tensor]:
        """The tokens' latent and rotary parts in new tensors, `[batch, length, width]` each."""
        values = self._decoded(0, self.length)
        if self.copies and self.window:
            values = self.copies.laid_over(values, self.window)
        values = self._turn(values, back=True)
        if lost_as and self.lost is not None:
            values = values.masked_fill(self.lost[:, : self.length, None], lost_as)
        widths, cut = self.widths or self.stored, self.stored[0]
        latent, rotary = values[..., : widths[0]], values[..., cut : cut + widths[1]]
        return latent.to(self.dtypes[0]), rotary.to(self.dtypes[1])
