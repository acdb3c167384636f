"""Serves a model of random weights in a real engine, with mixed-mla and with the engine's own back ends.

accuracy: the error of log-probabilities against transformers in float32, with graphs, prefix hits and
          drafts. Fails if ours is over 1.1 times that of the engine's own back end, or compiles late.
speed:    tokens a second, GPU time a step, and the tokens that fit in each format.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import report
import torch
import workload
from engine import OURS, VALUE_BYTES, Setup, find
from measure import Job, share_card
from model import Model

HERE = Path(__file__).parent


def setups(args: argparse.Namespace) -> Iterator[Setup]:
    if args.task == "speed":
        layers, drafts = args.layers or 32, args.drafts or 0
        longest = max(map(max, workload.SHAPES.values())) + workload.ROOM
        slots = max(sum(own) + (len(own) + 1) * workload.ROOM for own in workload.SHAPES.values())
    else:
        layers, drafts = args.layers or 4, 2 if args.drafts is None else args.drafts
        longest = 2000 + args.topk + workload.ROOM
        slots = 8 * longest
    for heads in args.heads:
        model = Model(heads, layers, topk=args.topk, latent=args.latent, rotary=args.rotary)
        for name, peers in find(args.engine).peers(model, tree=args.branches > 1).items():
            if name in args.caches if args.caches else (args.task, name) != ("speed", "fp16"):
                for backend in OURS, *peers:
                    yield Setup(args.engine, model, backend, name, longest, slots, drafts, args.branches)


def serve(job: Job, timeout: float) -> bool:
    """In a process of its own, whose output goes to a log beside the result."""
    (order := job.models / f"{job.setup.name}.job").write_bytes(pickle.dumps(job))
    with job.result.with_suffix(".log").open("w") as log:
        command = [sys.executable, str(HERE / "measure.py"), str(order)]
        try:
            return not subprocess.run(command, stdout=log, stderr=log, timeout=timeout).returncode
        except subprocess.TimeoutExpired:
            return False


def collect(args: argparse.Namespace, wanted: list[Setup], models: Path) -> report.Results:
    jobs = [Job(setup, args.task == "speed", models, args.out / f"{setup.name}.json") for setup in wanted]
    results = {}
    with ThreadPoolExecutor(args.jobs) as pool:
        running = {pool.submit(partial(serve, job, args.timeout)): job for job in jobs}
        for model in {setup.model for setup in wanted}:
            model.write(models)
        torch.cuda.empty_cache()
        if args.task == "accuracy":
            import judge

            load = cache(judge.load)
        for done in as_completed(running):
            job = running[done]
            if not done.result():
                print(f"Failed: see {job.result.with_suffix('.log')}", flush=True)
                continue
            results[job.setup] = result = json.loads(job.result.read_text())
            if args.task == "accuracy":
                result["error"] = judge.verdict(load(models / job.setup.model.name), result["records"])
                job.result.write_text(json.dumps(result))
    return {setup: results[setup] for setup in wanted if setup in results}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    engines = sorted(path.stem.removesuffix("_engine") for path in HERE.glob("*_engine.py"))
    parser.add_argument("engine", choices=engines)
    parser.add_argument("task", choices=["accuracy", "speed"])
    parser.add_argument("out", type=Path, help="a folder for each engine's result and log")
    parser.add_argument("--heads", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--caches", nargs="+", choices=VALUE_BYTES, help="by default, all that are served")
    parser.add_argument("--layers", type=int, help="by default 4 for accuracy, and 32 for speed")
    parser.add_argument("--drafts", type=int, help="MTP tokens: by default 2 for accuracy, and 0 for speed")
    parser.add_argument("--branches", type=int, default=1, help="with more, drafts are a tree, --drafts deep")
    parser.add_argument("--latent", type=int, default=512, help="a token's latent values")
    parser.add_argument("--rotary", type=int, default=64, help="a token's rotary values")
    parser.add_argument("--topk", type=int, default=0, help="serve a sparse model, whose queries see so many")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 10), help="engines at once")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each engine")
    args = parser.parse_args()
    wanted = list(setups(args))
    if not wanted or (args.branches > 1 and not wanted[0].drafts):
        parser.error(f"{args.engine} serves no such model or drafts; --branches needs --drafts and SGLang")
    if missing := set(args.caches or ()) - {setup.cache for setup in wanted}:
        parser.error(f"{', '.join(sorted(missing))} is not served for this model in this {args.engine}")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as models, share_card() if args.task == "accuracy" else nullcontext():
        results = collect(args, wanted, Path(models))
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{card}, {args.engine}", *{result["facts"]["version"] for result in results.values()}, end="\n\n")
    if args.task == "speed":
        print(report.speed(results), report.capacity(results), sep="\n\n")
        return len(results) < len(wanted)
    print(report.accuracy(results))
    ratios = [report.error_ratio(setup, results) or 0 for setup in results if setup.backend == OURS]
    late = any(result["facts"].get("compiled_while_serving") for result in results.values())
    return late or len(results) < len(wanted) or not all(ratio <= report.MOST_ERROR for ratio in ratios)


if __name__ == "__main__":
    sys.exit(main())
