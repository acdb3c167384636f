"""What the mask that reaches an attention module says about the cached tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

HIDING = -1e9  # a bias of this or less hides a token, as does the least value of its type
REFUSAL = (
    "attention_mask must cover the {} tokens, and only show or hide each, alike for all heads: a decode step "
    "takes no biases."
)


def _is_hidden(mask: Tensor) -> Tensor:
    return mask <= max(HIDING, torch.finfo(mask.dtype).min) if mask.is_floating_point() else ~mask


def _is_shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask


def _is_exactly(mask: Tensor, wanted: Tensor) -> bool:
    return bool(torch.where(wanted, _is_shown(mask), _is_hidden(mask)).all())


def _left_padding(mask: Tensor, count: int) -> Tensor | None:
    """Of `[batch, heads, queries, tokens]`, if that and causality over the last `count` are all it hides."""
    padding, positions = (~_is_shown(mask[:, 0, -1])).sum(1), torch.arange(mask.shape[-1], device=mask.device)
    wanted = (positions >= padding[:, None, None, None]) & (positions <= positions[-count:, None])
    return padding if _is_exactly(mask, wanted) else None


def _only_left_padding(mask: Tensor, count: int) -> Tensor:
    if (padding := _left_padding(mask, count)) is None:
        raise ValueError(
            "Under torch.compile, attention_mask may hide padding on the left alone: a graph has one layout."
        )
    return padding


# As an operator, it can read values in the middle of a compiled graph.
_left_padding_op = torch.library.custom_op(
    "mixed_mla::transformers_left_padding",
    _only_left_padding,
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)
_left_padding_op.register_fake(lambda mask, count: mask.new_empty(mask.shape[0], dtype=torch.int64))


def _spelled_out(mask: BlockMask) -> Tensor:
    batch, heads, count, length = mask.shape
    blocks, (rows, columns) = mask.to_dense().bool(), mask.BLOCK_SIZE
    blocks = blocks.repeat_interleave(rows, 2)[:, :, :count].repeat_interleave(columns, 3)[..., :length]
    return blocks & create_mask(mask.mask_mod, batch, heads, count, length, blocks.device)


class Mask:
    """The mask `given` to an attention function of this `kind`, for `count` new tokens that make `length`."""

    def __init__(
        self, given: Any, kind: str | None, causal: bool, batch: int, count: int, length: int
    ) -> None:
        self.given, self.kind, self.causal = given, kind, causal
        self.batch, self.count, self.length = batch, count, length
        # `read` finds one of these, unless there is no mask.
        self.padding: Tensor | None = None  # [batch], on the left
        self.shown: Tensor | None = None  # [batch, count, length], for any other pattern
        self._seen: Tensor | None = None

    def _dense(self) -> Tensor | None:
        """With four axes, as booleans or biases. None if the function would not read it as such."""
        mask = _spelled_out(self.given) if isinstance(self.given, BlockMask) else self.given
        if not isinstance(mask, Tensor):
            return None
        if self.kind == "flash":
            mask, readable = (mask != 0)[:, None, None], mask.ndim == 2
        else:  # eager and flex attention add a tensor to the scores, even one of booleans
            takes_booleans = self.kind == "sdpa" or mask is not self.given
            readable = mask.ndim == 4 and (
                mask.is_floating_point() or (mask.dtype == torch.bool and takes_booleans)
            )
        fits = readable and len(mask) in (1, self.batch) and mask.shape[2] in (1, self.count)
        return mask if fits and mask.shape[3] == self.length else None

    def seen(self) -> Tensor | None:
        """`[batch or 1, length]`: the tokens that some query sees. None if they all may."""
        if self._seen is None and (mask := self._dense()) is not None:
            self._seen = ~_is_hidden(mask.amax((1, 2)))
        return self._seen

    def read(self) -> None:
        """Before decode."""
        if self.padding is not None or self.shown is not None:
            return
        if self.given is None:
            # Without a mask, only flash attention hides the later new tokens and nothing else.
            if self.count > 1 and self.causal and self.kind != "flash":
                raise ValueError(f"attention_mask did not reach the attention of {self.count} new tokens.")
            return
        if (mask := self._dense()) is None:
            raise ValueError(REFUSAL.format(self.length))
        read = _left_padding_op if torch.compiler.is_compiling() else _left_padding
        count = self.count if self.causal and self.kind != "flash" else 1
        if (padding := read(mask.detach(), count)) is not None:
            self.padding = padding.expand(self.batch)
            return
        if not _is_exactly(mask, shown := _is_shown(mask[:, :1])):
            raise ValueError(REFUSAL.format(self.length))
        self.shown = shown[:, 0].expand(self.batch, self.count, -1)
        if (
            self.kind == "flash" and self.count > 1
        ):  # its mask has only the padding, of which it drops the queries
            self.shown = self.shown & self.shown[:, 0, -self.count :, None]
            self.shown = self.shown.tril(self.length - self.count) if self.causal else self.shown
