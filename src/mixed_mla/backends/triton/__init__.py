"""The back end for every GPU that Triton serves with matrix instructions: Ampere on, and AMD's CDNA.

Triton is imported only once a card needs it. `mixed-mla export` joins the modules that import nothing from
outside this folder into one file.
"""

import importlib
from functools import cache
from typing import Any

import torch

from ...cache import Pool
from ...data.facts import architecture, misaligned
from ...formats import ALL_WIDTHS
from ..contract import Serves, Spec

# Its formats and their largest scales are those of the table in formats/, which needs Triton.
SERVES = Serves(
    formats=(
        *("bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "fp8_v4"),
        *("int6", "mxfp4", "mxfp4_16"),
    ),
    widths=ALL_WIDTHS,
    layouts=("ragged", "paged", "page_list", "page_list_last", "sparse"),
    queries=(torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    options=("q_rope", "q_indptr", "q_scale", "causal", "return_lse", "batch_invariant", "sinks", "mask"),
    largest_scale={"mxfp4": 2.0**49, "mxfp4_16": 2.0**49},
)
OLDEST = (3, 6)  # the release of Triton


def __getattr__(name: str) -> Any:
    if name in ("build", "build_append", "build_gather", "merge"):
        return getattr(importlib.import_module(".launch", __name__), name)
    raise AttributeError(name)


@cache
def unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it needs a GPU, and the tensors are on {device}"
    try:
        import triton
    except ImportError as error:
        return f"Triton did not load; install the one that goes with torch ({error})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST:
        return f"it needs Triton {OLDEST[0]}.{OLDEST[1]} or later, and this is {triton.__version__}"
    arch = architecture(device)
    if arch in ("gfx90a", "gfx942", "gfx950") or (arch.startswith("sm_") and int(arch[3:]) >= 80):
        return None
    return f"it needs sm_80 or later, gfx90a, gfx942 or gfx950, and this card is {arch}"


def declines(pool: Pool, spec: Spec | None) -> str | None:
    return misaligned(pool.data, pool.rope)
