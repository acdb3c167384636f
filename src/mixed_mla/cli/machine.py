"""The devices and the software that a command runs on."""

import argparse
import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from .. import __version__
from ..backends.cuda import jit
from ..runtime import dispatch
from .terminal import UsageError

CPU = torch.device("cpu")


def gpu() -> torch.device | None:
    """torch's current one. CUDA_VISIBLE_DEVICES chooses among several."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def devices() -> list[torch.device]:
    """In order of preference."""
    return [device for device in (gpu(), CPU) if device is not None]


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1].strip()
    return f"{platform.machine()} CPU"


def versions() -> dict[str, str]:
    found = {"mixed-mla": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name, version in ("cuda", torch.version.cuda), ("rocm", torch.version.hip):
        if version:
            found[name] = version
    with contextlib.suppress(ImportError, RuntimeError):
        found["nvrtc"] = ".".join(map(str, jit.nvrtc_version()))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    return found


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=dispatch.BACKENDS,
        help="the back end to run (default: the one that decode picks, and on an MI355X cdna4 too)",
    )


def choose_device(backend: str | None) -> torch.device:
    """The GPU if the back end serves it, or else the CPU. With None, any back end will do."""
    reasons = []
    for device in devices():
        for _, reason in dispatch.verdicts(device, None, backend):
            if reason is None:
                return device
            reasons.append(reason)
    raise UsageError(f"--backend {backend} is unavailable: {reasons[0]}")


def backends_on(device: torch.device, backend: str | None) -> list[str | None]:
    """To try in turn: the one asked for, or else decode's choice and then those that must be named."""
    if backend is not None:
        return [backend]
    return [None, *(name for name in dispatch.OPT_IN if dispatch.load(name).unavailable(device) is None)]


def why_cpu(backend: str | None) -> str:
    """The start of a sentence, for when `choose_device` gave the CPU."""
    if (device := gpu()) is None:
        return "No GPU was found"
    if backend is not None:
        return f"The {backend} back end does not use the GPU"
    return f"No back end serves the {name_of(device)} (`mixed-mla info` says why)"
