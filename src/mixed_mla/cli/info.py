"""`mixed-mla info`."""

import argparse

import torch

from ..backends.cuda import jit
from ..data.facts import architecture
from ..runtime import dispatch
from . import machine
from .terminal import say

HELP = "show versions, devices, and which back ends can run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{machine.name_of(device)}, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    gigabytes = card.total_memory / 2**30
    return f"{card.name}, {architecture(device)}, {card.multi_processor_count} SMs, {gigabytes:.0f} GiB"


def _availability(backend: str) -> str:
    reasons = {device: dispatch.load(backend).unavailable(device) for device in machine.devices()}
    if served := [str(device) for device, reason in reasons.items() if reason is None]:
        caveat = f"; {dispatch.OPT_IN[backend]}" if backend in dispatch.OPT_IN else ""
        return f"available on {' and '.join(served)}{caveat}"
    return f"unavailable: {next(iter(reasons.values()))}"


def run(arguments: argparse.Namespace) -> int:
    devices = {str(device): _describe(device) for device in machine.devices()}
    sections = {
        "Versions": machine.versions(),
        "Devices": devices if machine.gpu() else {"gpu": "none that torch can use", **devices},
        "Back ends": {backend: _availability(backend) for backend in dispatch.BACKENDS},
        "Compile cache": {"folder": str(jit.cache_directory())},
    }
    for title, facts in sections.items():
        say(title, style="bold")
        say(*(f"  {name:<10} {value}" for name, value in facts.items()))
    return 0
