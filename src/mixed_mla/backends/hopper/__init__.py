"""The back end for sm_90 cards (H100, H200, H800, H20): CUDA C++, compiled by NVRTC on first use."""

from functools import cache

import torch

from ...facts import misaligned
from ...spec import Spec
from .. import Serves
from . import codec, driver, jit, launch, variants
from .codec import append, gather, merge
from .launch import build

__all__ = ["SERVES", "append", "build", "declines", "gather", "merge", "summary", "unavailable", "warm_up"]

SERVES = Serves(
    formats=("bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "mxfp4"),
    layouts=("ragged", "paged", "page_list", "page_list_last", "sparse"),
    queries=(torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    options=("q_rope", "q_indptr", "q_scale", "causal", "return_lse", "batch_invariant"),
)


@cache
def unavailable(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA Hopper card, and the tensors are on {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"it needs an sm_90 card, and {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
    try:
        jit.nvrtc_version()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC did not load; install cuda-bindings for torch's CUDA {torch.version.cuda} ({error})"
    return None


def declines(spec: Spec) -> str | None:
    return misaligned(spec.q, spec.q_rope, spec.out, spec.pool.data, spec.pool.rope)


def summary(spec: Spec) -> str:
    grid = variants.plan(spec, driver.sm_count(spec.device))
    format, mode, rows = grid.shape
    return (
        f"{format}, addressing by {mode.lower()}, tiles of 64 tokens by {rows} query rows; "
        f"{grid.blocks} blocks in crews of {grid.crew} take {spec.shares}"
    )


def warm_up(spec: Spec) -> None:
    shape = variants.plan(spec, driver.sm_count(spec.device)).shape
    for rows in variants.ROWS if spec.q_indptr else (shape.rows,):
        launch.load(shape._replace(rows=rows), spec.device)
    for kernel in "append", "gather":
        codec.load(kernel, spec.pool)
