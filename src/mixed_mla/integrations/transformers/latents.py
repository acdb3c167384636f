"""The latents of a batch of sequences, in one of our formats."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import api
from ...cache import KVCache
from ...formats import FORMATS, LATENT, ROTARY, WIDTH
from . import gradients, ranges
from .step import Step

GROWTH, GRANULE = 1.25, 64  # of the room for each sequence


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """64 by 64 and orthogonal, with entries that every float holds exactly."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, device="cpu")
        for _ in range(6):
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu"))
        # Signs from a fixed pattern keep a run of like values from adding up in one place.
        signs = torch.tensor([[1 if pow(i + 1, 33, 67) == 1 else -1] for i in range(64)], device="cpu")
        return (signs * matrix / 8).to(device, dtype)


def _at_most_32_bits(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


def _is_frozen(*tensors: Tensor | None) -> bool:
    """What was made in inference mode cannot be written outside it."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return any(x is not None and x.is_inference() for x in tensors)


class Latents:
    """Each sequence has a page of its own. Narrower latents are padded with zeros."""

    kv: KVCache  # while there are tokens
    scales: Tensor | None = None  # see `ranges`
    lost: Tensor | None = None
    history: Tensor | None = None  # see `gradients`
    widths: tuple[int, int] | None = None  # of the latent and the rotary part, as they came
    dtypes = torch.float32, torch.float32

    def __init__(self, format: str, rotate: bool) -> None:
        self.format, self.rotate, self.length = FORMATS[format], rotate, 0

    def _turn(self, values: Tensor, back: bool = False) -> Tensor:
        if not self.rotate:
            return values
        matrix = _hadamard(values.dtype, values.device)
        return (values.unflatten(-1, (-1, 64)) @ (matrix.T if back else matrix)).flatten(-2)

    def _join(self, latent: Tensor, rotary: Tensor) -> Tensor:
        """As 576 values, turned, and outside autograd's graph."""
        parts = [
            x if x.shape[-1] == n else pad(x, (0, n - x.shape[-1]))
            for x, n in ((latent, LATENT), (rotary, ROTARY))
        ]
        values = torch.cat(parts, -1).detach()
        return self._turn(values.to(_at_most_32_bits(values.dtype)))

    def _allocate(self, batch: int, device: torch.device) -> None:
        is_fp8 = self.format.one_scale
        self.kv = KVCache.empty(
            batch, GRANULE, self.format.name, scale=1.0 if is_fp8 else None, device=device
        )
        if is_fp8:  # bf16 holds any power of two that float32 does
            self.scales = torch.full(
                (batch, 1, WIDTH), ranges.FIRST_SCALE, dtype=torch.bfloat16, device=device
            )

    def _change_pages(self, change: Callable[[Tensor], Tensor]) -> None:
        data, scales = change(self.kv.data.view(torch.uint8)).view(self.kv.data.dtype), self.kv.scales
        if scales is not None:
            scales = change(scales) if self.format.scales_apart else scales.to(data.device)
        self.kv = KVCache(data, self.format.name, scales=scales)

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

    def clear(self) -> None:
        self.length, self.scales, self.lost, self.history = 0, None, None, None
        if hasattr(self, "kv"):
            del self.kv

    def append(self, latent: Tensor, rotary: Tensor, step: Step, is_read: bool = True) -> None:
        """`[batch, tokens, width]` each. `is_read` says whether this step reads them back."""
        (batch, count, _), widths = latent.shape, (latent.shape[-1], rotary.shape[-1])
        if not self.length:
            self.clear()
            self._allocate(batch, latent.device)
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
        if self.lost is None and self.format.name in ranges.LIMITS and values.dtype != self.kv.data.dtype:
            self.lost = values.new_zeros(self.kv.data.shape[:2], dtype=torch.bool)
        if self.lost is not None:
            read = end if is_read else self.length
            values = ranges.fit(self.kv, self.scales, self.lost, values, self.length, read, step)
        api.append(self.kv, values, step.slots(batch, self.kv.data.shape[1], self.length, end, values.device))
        self.length, self.widths, self.dtypes = end, widths, (latent.dtype, rotary.dtype)
        self.history = gradients.history(self.history, latent, rotary)

    def attend(self, q_latent: Tensor, q_rotary: Tensor, softmax_scale: float, step: Step) -> Tensor:
        """`[batch, q_len, heads, width]` each, to the mix of latents for each row."""
        q = self._join(q_latent, q_rotary)
        if self.scales is not None:
            q = (q * self.scales[:, None]).bfloat16()  # fp16 has not the range
        elif q.dtype not in self.format.queries:
            q = ranges.fp16_query(q, step) if self.format.name == "fp16" else q.to(self.format.queries[0])
        layout = step.layout(len(q), self.kv.data.shape[1], self.length, q.device)
        causal = step.mask is None or step.mask.causal
        out = api.decode(q, self.kv, layout, softmax_scale=softmax_scale, causal=causal)
        if self.scales is not None:
            out = out * self.scales[:, None, :, :LATENT]
        out = self._turn(out.to(q_latent.dtype), back=True)[..., : q_latent.shape[-1]]
        return gradients.barred(out, q_latent, q_rotary, self.history)

    def read(self, length: int, lost_as: float = 0) -> tuple[Tensor, Tensor]:
        """Copies of the first tokens' latent and rotary parts, `[batch, length, width]` each."""
        (batch, room, _), device = self.kv.data.shape, self.kv.data.device
        dtype = _at_most_32_bits(torch.promote_types(*self.dtypes))
        values = api.dequantize(self.kv, Step().slots(batch, room, 0, length, device), dtype=dtype)
        values = self._turn(values if self.scales is None else values * self.scales, back=True)
        if lost_as and self.lost is not None:
            values = values.masked_fill(self.lost[:, :length, None], lost_as)
        widths = self.widths or (LATENT, ROTARY)
        latent, rotary = values[..., : widths[0]], values[..., LATENT : LATENT + widths[1]]
        return latent.to(self.dtypes[0]), rotary.to(self.dtypes[1])
