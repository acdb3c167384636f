"""The back end for sm_90 cards (H100, H200, H800, H20): CUDA C++, compiled by NVRTC on first use."""

from functools import cache

import torch

from ...cache import Pool
from ...data.facts import misaligned
from ...formats import ALL_WIDTHS
from ..contract import Serves, Spec
from ..cuda import jit
from ..cuda.codec import build_append, build_gather, merge
from .launch import Launcher as build

__all__ = ["SERVES", "build", "build_append", "build_gather", "declines", "merge", "unavailable"]

SERVES = Serves(
    # Each has its csrc/formats/<name>.cuh.
    formats=(
        *("bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "fp8_v4"),
        *("int6", "mxfp4", "mxfp4_16"),
    ),
    widths=ALL_WIDTHS,
    layouts=("ragged", "paged", "page_list", "page_list_last", "sparse"),
    queries=(torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    options=(
        "q_rope",
        "q_indptr",
        "q_scale",
        "causal",
        "return_lse",
        "batch_invariant",
        "sinks",
        "mask",
        "lse_without_sinks",
    ),
    joins=("slots",),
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


def declines(pool: Pool, spec: Spec | None) -> str | None:
    return misaligned(*(spec.unaligned if spec else ()), pool.data, pool.rope)
