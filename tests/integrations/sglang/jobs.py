"""What tests do inside SGLang. Reads the names of pickled jobs, and runs each in a process of its own."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections import Counter
from dataclasses import replace
from functools import wraps
from importlib import import_module
from pathlib import Path

import torch

GPU = torch.cuda.device_count() > 0
DEVICE = {} if GPU else {"device": "cpu", "cuda_graph_backend_decode": "disabled"}
PREFIX = "mixed_mla.integrations.sglang"
SECONDS = 900


def resolve(folder, version=None, **options):
    """The back ends that SGLang's arguments come to, and what of ours they import."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    arguments = sys.modules[f"{PREFIX}.arguments"]
    if version:
        arguments.version = lambda: version
    if not GPU:
        torch.cuda.get_device_capability = lambda *_: (9, 0)  # SGLang asks, for a sparse model
    args = ServerArgs(model_path=str(folder), **DEVICE | options)
    getattr(args, "resolve_once", lambda: None)()
    args = arguments.resolved(args)
    return {
        "prefill": args.prefill_attention_backend or args.attention_backend,
        "decode": args.decode_attention_backend or args.attention_backend,
        "verify": args.speculative_attention_mode,
        "modules": {name.removeprefix(PREFIX) for name in sys.modules if name.startswith(PREFIX)},
    }


def audit(passes):
    """Counts our calls, and checks each layout by SGLang's positions: a wrong draft is merely rejected."""
    from mixed_mla.integrations.sglang.backend import Backend

    @wraps(attend := Backend.forward_decode)
    def audited(self, q, k, v, layer, batch, *more, **named):
        passes[batch.forward_mode.name + "+" * self.drafted] += 1
        if not GPU:  # where a graph's capture would pass made-up batches
            layout, page = self.forward_metadata, self.tables.page_size
            positions = batch.positions.view(len(layout.table), -1)
            if self.trees is not None and batch.forward_mode.is_target_verify():
                masks, places = self.trees[: len(positions)], torch.arange(positions.shape[1])
                assert torch.equal(masks.sum(2) - 1, positions - positions[:, :1])  # itself and its ancestors
                passes["forked"] += not masks[:, -1].all()
                positions = positions[:, :1] + places  # siblings share a position, but not a slot
            assert torch.equal(layout.lengths, positions[:, -1] + 1)
            slots = layout.table.gather(1, positions // page) * page + positions % page
            assert torch.equal(slots.flatten(), batch.out_cache_loc)
        return attend(self, q, k, v, layer, batch, *more, **named)

    Backend.forward_decode = Backend.forward_extend = audited


def serve(setup, folder, rounds, count, preempt_every=0, **options):
    from sglang.srt.managers import scheduler
    from sglang_engine import Engine

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = preempt_every > 0, preempt_every
    passes, compiles = Counter(), options.get("enable_torch_compile")
    if compiles:
        torch._dynamo.config.disable = False
    else:
        audit(passes)
    engine = Engine(setup, lambda: folder, lambda: None, **DEVICE | options)
    records = [record for prompts in rounds for record in engine.generate(prompts, count)]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return engine.facts() | {"records": records, "passes": passes, "dynamo_graphs": graphs}


def budget(setup, folder):
    """The bytes that SGLang would give its cache and those that it gives, with the scratch of one call."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator as Sizer
    from sglang_engine import Engine

    import mixed_mla as mla
    from mixed_mla.integrations.sglang import startup

    found = {}

    def recorded(name, function):
        return lambda *arguments, **options: found.setdefault(name, function(*arguments, **options))

    startup.warmup = recorded("scratch", mla.warmup if GPU else lambda *_, **__: 1 << 20)  # a CPU takes none
    Sizer._profile_available_bytes = recorded("offered", Sizer._profile_available_bytes)

    def before_cache():  # by now, our hook wraps the first record
        Sizer._profile_available_bytes = recorded("given", Sizer._profile_available_bytes)

    Engine(setup, lambda: folder, before_cache, **DEVICE)
    return found


def through_pool(setup, folder, tokens):
    """Writes and reads tokens as a card's prefill does, and moves them as a tree's drafts are moved."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator as Sizer
    from sglang_engine import Engine

    import mixed_mla as mla

    def before_cache():  # so that SGLang works out the slots from bytes
        Sizer._profile_available_bytes = lambda *_, **__: 3_000_000

    setup = replace(setup, slots=0)
    engine = Engine(
        setup, lambda: folder, before_cache, **DEVICE | {"max_total_tokens": None, "page_size": 16}
    )
    runner = engine.scheduler.tp_worker.model_runner
    pool, module, cut = runner.token_to_kv_pool, runner.model.model.layers[1].self_attn, setup.model.latent
    cache = runner.attn_backend.decode_backend.caches[1]
    tokens, slots = (
        tokens.to(runner.device)[:, None],
        torch.arange(len(tokens), device=runner.device) * 3 + 17,
    )
    pool.set_mla_kv_buffer(
        module.attn_mha, slots, tokens[..., :cut].contiguous(), tokens[..., cut:].contiguous()
    )
    found = {"stored": mla.dequantize(cache, slots), "layer": pool.get_key_buffer(1)[slots, 0]}
    if setup.cache != "mxfp4_16":
        pool.move_kv_cache(slots + 1, slots)
        found["gathered"] = torch.cat(pool.get_mla_kv_buffer(module.attn_mha, slots + 1, tokens.dtype), 2)[
            :, 0
        ]
    facts = engine.facts() | {"in_place": cache.data.data_ptr() == pool.kv_buffer[1].data_ptr()}
    facts["threshold"] = module.chunked_prefix_cache_threshold
    return facts | {name: x.float().cpu().numpy() for name, x in found.items()}


def with_layer(setup, folder, **attributes):
    """Starts SGLang as if a model had given its second layer these."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang_engine import Engine

    @wraps(build := RadixAttention.__init__)
    def changed(self, *arguments, **options):
        build(self, *arguments, **options)
        vars(self).update(attributes if self.layer_id == 1 else {})

    RadixAttention.__init__ = changed
    Engine(setup, lambda: folder, lambda: None, **DEVICE)


def run(job):
    signal.alarm(SECONDS)
    with job.with_suffix(".log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    name, arguments, options = pickle.loads(job.read_bytes())
    try:
        result = globals()[name](*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        if not str(result := error).startswith("mixed_mla cannot"):
            os._exit(1)
    job.write_bytes(pickle.dumps(result))
    os._exit(0)  # SGLang's threads never end


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if not GPU:  # import once, and fork. With a GPU, the import would start CUDA
        for name in "managers.scheduler", "models.registry":
            import_module(f"sglang.srt.{name}")
    for line in sys.stdin:
        if GPU:
            print(subprocess.run([sys.executable, __file__, line.strip()]).returncode, file=answers)
        elif child := os.fork():
            print(os.waitpid(child, 0)[1], file=answers)
        else:
            run(Path(line.strip()))


if __name__ == "__main__":
    run(Path(sys.argv[1])) if sys.argv[1:] else main()
