"""The prompts that every engine gets."""

import random

from model import VOCABULARY

Prompt = list[int]

TOP = 5  # log-probabilities that are judged at each step
SHAPES = {  # the lengths of the requests that are timed
    "8 x 8192": [8192] * 8,
    "64 x 8192": [8192] * 64,
    "64 skewed": [8192 // (1 + i) for i in range(64)],  # one of 8,192, a half of that, a third and so on
}
ROOM = 256  # tokens that a request may add to its prompt


def prompt(seed: int, length: int) -> Prompt:
    """Of two with one seed, the shorter is a prefix of the longer."""
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def rounds(longest: int) -> list[list[Prompt]]:
    """Lengths around the ends of pages; then the same prompts a little longer, which hit the prefix cache."""
    lengths = [1, 5, 15, 63, 64, 65, 130, longest // 3, longest // 2, longest - 1, longest]
    extras = [3, 9, 40, 2, 1, 7, 5, 100, 11, 6, 150]
    longer = [length + extra for length, extra in zip(lengths, extras, strict=True)]
    return [[prompt(seed, length) for seed, length in enumerate(own)] for own in (lengths, longer)]


def timed(shape: str) -> list[Prompt]:
    """No two share a page."""
    return [prompt(1000 + seed, length) for seed, length in enumerate(SHAPES[shape])]
