"""One engine's process, which `run.py` starts: `measure.py JOB`, where the file holds a pickled `Job`."""

import fcntl
import json
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
import workload
from engine import Engine, Setup, find

ANSWER = 48  # tokens that are judged for each prompt
TIMED_STEPS, PROFILED_STEPS = 48, 4


@dataclass(frozen=True)
class Job:
    setup: Setup
    timed: bool  # or else judged
    models: Path
    result: Path


def wall_time(step: Callable[[int], int]) -> dict[str, float]:
    start, tokens, stop = time.perf_counter(), step(TIMED_STEPS), time.perf_counter()
    return {"step_ms": 1e3 * (stop - start) / TIMED_STEPS, "tokens_per_s": tokens / (stop - start)}


def gpu_time(step: Callable[[int], int], role: Callable[[str], str | None], layers: int) -> dict[str, Any]:
    """The time in which a kernel was running. Kernels that overlap count once."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(PROFILED_STEPS)
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    spans = [(e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA"]
    kernels, roles, reached = Counter[str](), Counter[str | None](), 0
    for start, stop, name in sorted(spans):
        added = max(stop - max(start, reached), 0) / 1e3 / PROFILED_STEPS
        kernels[name[:120]] += added
        roles[role(name)] += added / layers
        reached = max(reached, stop)
    shares = {f"{name}_us": roles[name] for name in ("attention", "append")}
    return shares | {"gpu_ms": kernels.total() / 1e3, "kernels_us": dict(kernels.most_common())}


def speed(engine: Engine, layers: int) -> dict[str, dict[str, Any]]:
    shapes: dict[str, dict[str, Any]] = {}
    for shape in workload.SHAPES:
        with engine.decoding(workload.timed(shape)) as step:
            step(8)
            shapes[shape] = wall_time(step)
    for shape in workload.SHAPES if torch.cuda.is_available() else ():  # last, as the profiler slows launches
        with engine.decoding(workload.timed(shape)) as step:
            step(8)
            shapes[shape] |= gpu_time(step, engine.role, layers)
    return shapes


def share_card() -> IO[str]:
    """A lock that lasts while its file is open. Engines start together, and are timed in turn."""
    card = Path(tempfile.gettempdir(), f"mixed-mla-card-{os.getuid()}.lock").open("w")  # noqa: SIM115
    fcntl.flock(card, fcntl.LOCK_SH)
    return card


def wait_for_room(size: int) -> None:
    """An engine that ends gives up its lock before the driver has freed its memory."""
    deadline = time.monotonic() + 10
    while torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 1.1 * size:
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def main(job: Job) -> None:
    setup, card = job.setup, share_card()

    def folder() -> Path:
        while not (path := job.models / setup.model.name).exists():
            time.sleep(0.1)
        return path

    @cache
    def take_turn() -> None:
        if job.timed:
            fcntl.flock(card, fcntl.LOCK_UN)
            fcntl.flock(card, fcntl.LOCK_EX)
            wait_for_room(setup.cache_bytes)

    engine = find(setup.engine)(setup, folder, take_turn)
    take_turn()
    result: dict[str, Any]
    if job.timed:
        result = {"shapes": speed(engine, setup.model.layers)}
    else:
        rounds = workload.rounds(setup.longest - workload.ROOM)
        result = {"records": [record for prompts in rounds for record in engine.generate(prompts, ANSWER)]}
    job.result.write_text(json.dumps(result | {"facts": engine.facts()}))
    sys.stdout.flush()
    os._exit(0)  # an engine's slow shutdown would keep the next one waiting


if __name__ == "__main__":
    try:
        main(pickle.loads(Path(sys.argv[1]).read_bytes()))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # or a failed engine can hang in its shutdown, with the card's lock held
