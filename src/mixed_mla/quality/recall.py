"""A test that only distant tokens can pass: a shuffled passage, and then the same again.

On plain text, a prediction comes mostly from the last few tokens, which hides what a cache loses of others.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .samples import Sample

CUE = 8  # tokens of the repeat that are part of the prompt: until it has seen a few, a model cannot know


def distance(contexts: Sequence[Tensor]) -> int:
    """How far back each answer is."""
    return len(contexts[0]) // 2


def samples(contexts: Sequence[Tensor]) -> list[Sample]:
    """One for each context of full length. Its first token, which may mark the start, stays in place."""
    size, random = distance(contexts), torch.Generator().manual_seed(0)
    made = []
    for ids in contexts:
        if len(ids) == len(contexts[0]):
            passage = ids[1 + torch.randperm(size, generator=random)]
            made.append(Sample(torch.cat([ids[:1], passage, passage]), size + CUE))
    return made
