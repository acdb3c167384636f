"""What the benchmark asks of an engine. `<name>_engine.py` has a class `Engine` that keeps this contract.

That module must import quickly, and so imports its engine only inside the class.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypedDict

from model import Model
from workload import Prompt

OURS = "mixed-mla"
VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "fp8_block": Fraction(656, 576), "mxfp4": Fraction(17, 32)}
VALUE_BYTES |= {"mxfp4_rotated": Fraction(17, 32), "mxfp4_16": Fraction(9, 16), "int6": Fraction(3, 4)}
TOKEN_BYTES = {"int6": 16}  # that a token takes beside its values' share


@dataclass(frozen=True)
class Setup:
    """One start of an engine."""

    engine: str
    model: Model
    backend: str  # OURS, or the engine's name for one of its own
    cache: str  # a key of VALUE_BYTES. With "fp16" the model runs in fp16, and otherwise in bf16
    longest: int  # tokens in a request, with what it generates
    slots: int  # tokens that the cache must hold
    drafts: int = 0  # MTP tokens a step
    branches: int = 1  # with more, drafts are a tree that is `drafts` deep, and the model drafts for itself

    @property
    def name(self) -> str:
        return f"{self.engine}-{self.model.name}-{self.cache}-d{self.drafts}x{self.branches}-{self.backend}"

    @property
    def cache_bytes(self) -> int:
        index_bytes = 132 if self.model.topk else 0  # the key of V3.2's indexer, and its scale
        token_bytes = math.ceil(VALUE_BYTES[self.cache] * (self.model.latent + self.model.rotary))
        token_bytes += TOKEN_BYTES.get(self.cache, 0)
        return self.slots * (self.model.layers + bool(self.drafts)) * (token_bytes + index_bytes)


class Record(TypedDict):
    prompt: Prompt
    answer: list[int]
    top: list[list[tuple[int, float]]]  # at each step, the likeliest tokens and their log-probabilities


class Engine(Protocol):
    @staticmethod
    def peers(model: Model, tree: bool) -> dict[str, list[str]]:
        """For each cache that we serve in this engine, its own fastest back ends for that cache, if any."""

    def __init__(self, setup: Setup, folder: Callable[[], Path], before_cache: Callable[[], None]) -> None:
        """Starts the engine, with its graphs and its prefix cache.

        `folder()` waits for the model to be written, so import first. `before_cache()` waits until the card
        is this engine's alone: calling it before the cache is allocated lets more engines start at once.
        """

    def generate(self, prompts: list[Prompt], count: int) -> list[Record]:
        """`count` greedy tokens for each, with `workload.TOP` log-probabilities at each step."""

    def decoding(self, prompts: list[Prompt]) -> AbstractContextManager[Callable[[int], int]]:
        """Once every request decodes, gives a function that makes so many steps and counts their tokens.

        The kernels must run in this process, where the profiler is.
        """

    def facts(self) -> dict[str, Any]:
        """`version`; `slots`, the tokens that its cache holds; `cache_bytes`; and any other counts."""

    @staticmethod
    def role(kernel: str) -> str | None:
        """Of a kernel's name: "attention", "append" or neither."""


def find(name: str) -> type[Engine]:
    return import_module(f"{name}_engine").Engine
