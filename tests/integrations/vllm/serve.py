"""Starts vLLM once for each line of its input: the path of a pickled job, which gets the result.

Each start is in a forked process, since importing vLLM takes longer than a case.
"""

import json
import multiprocessing
import os
import pickle
import sys
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path
from unittest import mock

import workload
from vllm_engine import Engine

from mixed_mla import dequantize
from mixed_mla.integrations.rotation import turn
from mixed_mla.testing import relative_error

ANSWER, TIMEOUT = 6, 900  # tokens, seconds


def watch():
    """Counts the forms of our calls in this process."""
    from mixed_mla.integrations.vllm import common, readback

    seen, decode = Counter(), common.decode

    def counted(q, cache, layout, **options):
        form = (
            "packed"
            if "q_indptr" in options
            else "even"
            if (q[0] if isinstance(q, tuple) else q).ndim == 4
            else "single"
        )
        seen.update([form, cache.format, layout.kind])
        return decode(q, cache, layout, **options)

    def update(impl, latent, rotary, pages, slots, name, scale, *more, write=common.Impl.do_kv_cache_update):
        """Notes a cache whose tokens are the rotated ones, and not those that came."""
        write(impl, latent, rotary, pages, slots, name, scale, *more)
        if pages.numel() and slots[0] >= 0:
            stored = dequantize(impl.wrap(pages, scale), slots[0])[: latent.shape[1]]
            if relative_error(stored, turn(latent[0])) < 0.2:
                seen.update(["rotated"])

    common.Impl.do_kv_cache_update = update
    common.decode, readback.PIECE = counted, 100
    return seen


def serve(setup, folder, lengths, changes):
    from vllm.v1.executor.abstract import Executor

    from mixed_mla.integrations.vllm import startup

    def held():
        scratch.append(sum(map(len, startup._held.values())))

    def measured(executor, measure=Executor.determine_available_memory):
        held()
        return measure(executor)

    seen, scratch, Executor.determine_available_memory = watch(), [], measured
    engine = Engine(setup, lambda: folder, lambda: None, **changes)
    held()
    scheduler = engine.core.scheduler
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        rounds = [[workload.prompt(seed, length) for seed, length in enumerate(own)] for own in lengths]
        records = [record for prompts in rounds for record in engine.generate(prompts, ANSWER)]
    result = {"records": records, "seen": seen, "preemptions": preempt.call_count} | engine.facts()
    result["scratch"] = scratch
    engine.core.shutdown()
    return result


def answer(path):
    try:
        result = serve(*pickle.loads(path.read_bytes()))
    except Exception:
        result = {"error": traceback.format_exc()}
    path.write_text(json.dumps(result))


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to its output, from its import on
    for module in "vllm.entrypoints.llm", "cpu_worker":
        import_module(module)
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=answer, args=[Path(line.strip())])
        process.start()
        process.join(TIMEOUT)
        process.kill()
        process.join()
        print(process.exitcode, file=replies)
