"""Attention sinks: for each head, the score of one more token whose value is 0."""

from torch import Tensor


def drain(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Takes the sinks' share of the weight from `out`, given the natural LSE of the tokens alone."""
    out *= (lse - sinks).sigmoid().masked_fill_(lse.isneginf(), 0)[..., None]
