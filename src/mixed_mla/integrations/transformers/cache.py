"""One layer's latents, in one of our formats."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import CacheLayerMixin

from ... import api
from ...cache import KVCache
from ...facts import either
from ...formats import FORMATS, LATENT, ROTARY, fp8_scale
from ...layouts import Ragged

MAX_QUERIES = 16  # more new tokens than this are a prompt
HEADROOM = 16  # fp8 saturates at so many times the prompt's largest value. A float loses little by that
GROWTH, GRANULE = 1.25, 64  # of the room for each sequence
CACHE_NAMES = ("cache", "past_key_values")  # of the models' argument, in newer and older transformers


def parameters_of(model: Any) -> list[str]:
    return list(inspect.signature(type(model.base_model).forward).parameters)[1:]


def cache_name(parameters: list[str]) -> str:
    for name in CACHE_NAMES:
        if name in parameters:
            return name
    raise RuntimeError(
        f"This release of transformers is not supported: no argument is {either(CACHE_NAMES)}."
    )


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


class Step:
    """What the layers of one forward pass share."""

    def __init__(self, mask: Tensor | None = None, cache: Any = None) -> None:
        self.mask, self.cache = mask, cache
        self.padding: Tensor | None = None
        self._made: dict[tuple[Any, ...], Any] = {}

    def read_mask(self, length: int) -> None:
        """Before decode: finds the tokens to pass over at the start of each sequence."""
        if self.mask is None or self.padding is not None:
            return
        real = self.mask != 0 if isinstance(self.mask, Tensor) and self.mask.shape[1:] == (length,) else None
        if real is None or (real[:, :-1] > real[:, 1:]).any():
            raise ValueError(f"attention_mask must be [batch, {length}], with padding on the left alone.")
        self.padding = (~real).sum(1)

    def slots(self, batch: int, room: int, begin: int, end: int, device: torch.device) -> Tensor:
        if (key := (batch, room, begin, end, device)) not in self._made:
            self._made[key] = torch.arange(batch, device=device)[:, None] * room + torch.arange(
                begin, end, device=device
            )
        return self._made[key]

    def layout(self, batch: int, room: int, length: int, device: torch.device) -> Ragged:
        if (key := (batch, room, length, device)) not in self._made:
            padding = (
                torch.zeros(batch, dtype=torch.int64, device=device)
                if self.padding is None
                else self.padding.to(device)
            )
            self._made[key] = Ragged(
                torch.arange(batch + 1, device=device) * room + pad(padding, (0, 1)), length - padding
            )
        return self._made[key]


class LatentLayer(CacheLayerMixin):
    """Each sequence has a page of its own. Narrower latents are padded with zeros."""

    is_sliding, is_croppable, supports_early_init = False, True, False
    kv: KVCache

    def __init__(self, format: str, rotate: bool) -> None:
        super().__init__()
        self.format, self.rotate, self.length = FORMATS[format], rotate, 0

    def _turn(self, values: Tensor, back: bool = False) -> Tensor:
        if not self.rotate:
            return values
        matrix = _hadamard(values.dtype, values.device)
        return (values.unflatten(-1, (-1, 64)) @ (matrix.T if back else matrix)).flatten(-2)

    def _widen(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        parts = (
            x if x.shape[-1] == n else pad(x, (0, n - x.shape[-1]))
            for x, n in ((latent, LATENT), (rotary, ROTARY))
        )
        latent, rotary = (self._turn(x if x.stride(-1) == 1 else x.contiguous()) for x in parts)
        return latent, rotary

    def _move(self, change: Callable[[Tensor], Tensor]) -> None:
        """Applies a change of the batch or token axis to the values and their block scales."""
        if self.is_initialized:
            data, scales = self.kv.data, self.kv.scales
            if scales is not None and self.format.scaling == "block":
                scales = change(scales)
            self.kv = KVCache(
                change(data.view(torch.uint8)).view(data.dtype), self.format.name, scales=scales
            )

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        scale = None
        if self.format.scaling == "tensor":
            peak = torch.maximum(key_states.abs().amax(), value_states.abs().amax()).float().reshape(1)
            scale = fp8_scale(HEADROOM * peak, self.format.dtypes[0])
        self.kv = KVCache.empty(
            len(key_states), GRANULE, self.format.name, scale=scale, device=key_states.device
        )
        self.is_initialized = True

    def append(self, latent: Tensor, rotary: Tensor, step: Step) -> None:
        """`[batch, tokens, width]` each."""
        latent, rotary = self._widen(latent.detach(), rotary.detach())
        if not self.length:
            self.lazy_initialization(latent, rotary)
        (batch, room, _), end = self.kv.data.shape, self.length + latent.shape[1]
        if len(latent) != batch:
            raise ValueError(f"past_key_values holds {batch} sequences, and the input has {len(latent)}.")
        if end > room:
            more = -(-max(end, int(room * GROWTH)) // GRANULE) * GRANULE - room
            self._move(lambda tensor: pad(tensor, (0, 0, 0, more)))
            room += more
        api.append(self.kv, (latent, rotary), step.slots(batch, room, self.length, end, latent.device))
        self.length = end

    def attend(self, q_latent: Tensor, q_rotary: Tensor, softmax_scale: float, step: Step) -> Tensor:
        """`[batch, q_len, heads, width]` each, to the mix of latents for each row."""
        dtype = q_latent.dtype if q_latent.dtype in self.format.queries else self.format.queries[0]
        latent, rotary = self._widen(q_latent, q_rotary)
        layout = step.layout(len(latent), self.kv.data.shape[1], self.length, latent.device)
        out = api.decode((latent.to(dtype), rotary.to(dtype)), self.kv, layout, softmax_scale=softmax_scale)
        return self._turn(out.to(q_latent.dtype), back=True)[..., : q_latent.shape[-1]]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """For a prompt: takes `[batch, 1, tokens, width]`, and returns it after what was cached."""
        before, step = self.length, Step()
        if before and key_states.shape[2] <= MAX_QUERIES:
            raise RuntimeError(
                "The model's own attention was given a decode step over mixed-mla's cache. Either disable() "
                "came after the cache was filled, or this release of transformers is not supported."
            )
        self.append(key_states[:, 0], value_states[:, 0], step)
        if not before:
            return key_states, value_states
        slots = step.slots(len(key_states), self.kv.data.shape[1], 0, before, key_states.device)
        past = self._turn(api.dequantize(self.kv, slots, dtype=key_states.dtype), back=True)[:, None]
        latent, rotary = (
            past[..., : key_states.shape[-1]],
            past[..., LATENT : LATENT + value_states.shape[-1]],
        )
        return torch.cat([latent, key_states], 2), torch.cat([rotary, value_states], 2)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.length = 0

    def crop(self, tokens_to_remove: int) -> None:
        """A positive count is the length to keep, as in transformers."""
        kept = tokens_to_remove if tokens_to_remove > 0 else self.length + tokens_to_remove
        self.length = max(min(int(kept), self.length), 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._move(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self._move(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._move(lambda tensor: tensor.repeat_interleave(repeats, 0))
