"""The decode kernel for gfx950, the MI355X and MI350X, in Triton's Gluon. It builds on the Triton back end.

No card has run it, so it serves only a call that names it. Triton is imported only once a card needs it.
"""

import importlib
from functools import cache
from typing import Any

import torch

from ...cache import Pool
from ...data.facts import architecture
from ...formats import Widths
from .. import triton
from ..contract import Serves, Spec

SERVES = Serves(
    formats=("bf16", "fp8", "mxfp4"),
    widths=(Widths(512, 64),),
    layouts=("ragged", "paged", "page_list", "page_list_last"),
    queries=(torch.bfloat16,),
    options=("q_rope", "q_indptr", "causal", "return_lse"),
)
RELEASE = "3.6."  # of Triton: the machine code that was emulated is that compiler's
SPAN_TOKENS = 64  # as in shapes.py, which needs Triton


def __getattr__(name: str) -> Any:
    if name == "build":
        return importlib.import_module(".launch", __name__).Launcher
    if name in ("build_append", "build_gather", "merge"):
        return getattr(triton, name)
    raise AttributeError(name)


@cache
def unavailable(device: torch.device) -> str | None:
    if device.type == "cuda" and (arch := architecture(device)) != "gfx950":
        return f"it needs gfx950 (MI355X or MI350X), and this card is {arch}"
    if reason := triton.unavailable(device):
        return reason
    found = importlib.import_module("triton").__version__
    return None if found.startswith(RELEASE) else f"it needs Triton {RELEASE}x, and this is {found}"


def _out_of_reach(pool: Pool, paged: bool) -> str | None:
    """The kernel works out offsets in 32 bits: see places.py."""
    for facts in pool.token_tensors:
        page, slot = pool.strides(facts)
        if slot >= 2**23 or (paged and page >= 2**32):
            return "it needs tokens under 8 MiB apart, and pages under 4 GiB"
        gib = 4 if facts is pool.scales else 16
        if paged and pool.page_size % SPAN_TOKENS and facts.extent >= gib << 30:
            return f"with {gib} GiB of {facts.name}, it needs pages of a multiple of {SPAN_TOKENS} tokens"
    return None


def declines(pool: Pool, spec: Spec | None) -> str | None:
    if spec is not None:
        if spec.unaligned:
            return "it needs rows of q and out that start on multiples of 16 bytes"
        if not pool.slots:
            return "it needs a cache of one slot or more"
        if spec.mode == "contiguous" and not pool.unbroken:
            return "under Ragged, it needs a cache with no gaps between its pages"
        if reason := _out_of_reach(pool, spec.mode == "pages"):
            return reason
    return triton.declines(pool, spec)
