"""`Latents` as a layer of transformers' `DynamicCache`."""

from typing import Any

import torch
from torch import Tensor
from transformers import CacheLayerMixin

from ...cache import KVCache
from ...formats import FORMATS, LATENT, ROTARY, WIDTH
from . import gradients
from .latents import Latents
from .step import Step

MAX_QUERIES = 16  # more new tokens than this are a prompt


class PassedBy(ValueError, RuntimeError):
    """A decode step took the slow way round."""


def _check_parts(keys: Any, values: Any) -> None:
    one, other = (tuple(x.shape) if isinstance(x, Tensor) else () for x in (keys, values))
    are_paired = len(one) == len(other) == 4 and one[:3] == other[:3]
    if not are_paired or one[1] != 1 or one[3] > LATENT or other[3] > ROTARY:
        raise ValueError(
            f"A cache layer's keys and values have shapes {one} and {other}; expected "
            f"[batch, 1, tokens, width] each, at most {LATENT} and {ROTARY} wide."
        )


def _are_equal(one: Tensor, other: Tensor) -> bool:
    alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return alike and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


class LatentLayer(Latents, CacheLayerMixin):
    """`keys` and `values` lend out decoded copies. The next use encodes them again, if they were changed."""

    is_sliding, is_croppable = False, True
    step: Step | None = None  # during a forward pass
    is_torn = False  # whether a pass failed after which the cache's recurrent layers may be ahead of this one
    _lent: list[Any] | None = None

    def __init__(self, format: str, rotate: bool, window: int | None = None) -> None:
        Latents.__init__(self, format, rotate, window)
        self.is_initialized = False

    def _lend(self) -> list[Any]:
        if self._lent is None:
            with torch.inference_mode(False):  # which turns autograd on: a look must not drop the history
                parts = self.read(torch.nan) if self.length else ()
                copies = [gradients.barred(x[:, None].clone(), self.history) for x in parts]
            self._lent = copies or [None, None]
        return self._lent

    @property
    def keys(self) -> Tensor | None:
        return self._lend()[0]

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._lend()[0] = keys

    @property
    def values(self) -> Tensor | None:
        return self._lend()[1]

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._lend()[1] = values

    def take_back(self) -> None:
        """Ends a loan of `keys` and `values`."""
        if self._lent is None:
            return
        if all(x is None or not x.numel() for x in self._lent):
            self.clear()
        else:
            _check_parts(*self._lent)
            latent, rotary = (x[:, 0] for x in self._lent)
            if not (self.length and all(map(_are_equal, (latent, rotary), self.read(torch.nan)))):
                self.clear()
                self.lazy_initialization(latent, rotary)
                self.append(latent, rotary, Step())
            with torch.inference_mode(False):
                self.history = gradients.history(*self._lent)
        self._lent = None

    def mark(self) -> dict[str, Any]:
        """The attributes to assign, to undo the passes that follow."""
        return {"length": self.length, "history": self.history, "copies": self.copies, "_lent": None}

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """For a prompt: takes `[batch, 1, tokens, width]`, and returns it after what was cached."""
        self.take_back()
        _check_parts(key_states, value_states)
        if self.length and key_states.shape[2] <= MAX_QUERIES:
            raise PassedBy(
                "The model's own attention, or another caller of the cache's update, was given a decode step "
                "over mixed-mla's cache. Either disable() came after the cache was filled, or a self_attn or "
                "its forward was replaced, or this release of transformers is not supported."
            )
        past = [gradients.barred(x[:, None], self.history) for x in self.read()] if self.length else None
        self.lazy_initialization(key_states, value_states)
        self.append(key_states[:, 0], value_states[:, 0], self.step or Step(), is_read=False)
        if past is None:
            return key_states, value_states
        latent, rotary = past
        return torch.cat([latent, key_states], 2), torch.cat([rotary, value_states], 2)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        if self._lent is None:
            return self.length
        return 0 if (keys := self._lent[0]) is None or not keys.numel() else keys.shape[-2]

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.clear()
        self._lent, self.is_initialized, self.is_torn = None, False, False

    def crop(self, tokens_to_remove: int) -> None:
        """A positive count is the length to keep, as in transformers 5.17."""
        self.take_back()
        kept = tokens_to_remove if tokens_to_remove > 0 else self.length + tokens_to_remove
        self.shorten(max(min(int(kept), self.length), 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.take_back()
        self.move(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.take_back()
        self.move(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.take_back()
        self.move(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def offload(self) -> None:
        self.take_back()
        self.move(Tensor.cpu)

    def prefetch(self) -> None:
        self.take_back()
        self.move(lambda tensor: tensor.to(self.device))

    def __copy__(self) -> "LatentLayer":
        """Tokens are written in place, so a copy that shared them would be overwritten."""
        self.take_back()
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), step=None)
        twin.move(Tensor.clone)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self.take_back()
        history = None if self.history is None else self.history.detach().requires_grad_()
        return vars(self) | {"step": None, "history": history, "format": self.format.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, format=FORMATS[getattr(state["format"], "name", state["format"])])
        if self.length and "history" not in state:  # saved when a layer had one fp8 scale and nothing else
            data, scale = self.kv.data, self.kv.scales
            self.device = data.device
            if self.format.one_scale and scale is not None:
                self.scales = scale.repeat(len(data), 1, WIDTH)
                self.kv = KVCache(data, self.format.name, scales=torch.ones_like(scale))
