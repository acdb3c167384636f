"""SGLang, as `engine.py` asks: its scheduler, which is all of it but the tokenizer and the HTTP server.

The scheduler's own loop runs in a thread of this process, and is held between steps.
"""

import json
import os
import re
import sys
import tempfile
import uuid
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from engine import OURS, Record, Setup
from model import Model
from safetensors.torch import safe_open, save_file
from workload import ROOM, TOP, Prompt

from mixed_mla import KVCache, append
from mixed_mla.backends.cuda import driver

LOCAL = {  # nothing is fetched, and nothing listens beyond this machine
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Tokens that prefill expands at once. At 128 heads SGLang's default takes 14 GiB, where engines share a card.
CHUNKS = {"SGLANG_MAX_KV_CHUNK_CAPACITY": "16384"}
CACHES = {"fp8": "fp8_e4m3", "mxfp4_16": "fp4_mx_block16", "int6": "int6", "mxfp4_rotated": "mxfp4_rotated"}
MOST_DRAFTS = 16
NO_MTP = {"architectures": ["DeepseekV2ForCausalLM"], "num_nextn_predict_layers": 0}
ROLES = {
    "attention": r"^decode$|FlashAttnFwd|prepare_varlen|flash_fwd|get_mla_metadata|BatchMLA",
    "append": r"^append$|set_mla_kv_buffer|index_put",
}


def _options(setup: Setup) -> dict[str, Any]:
    options: dict[str, Any] = {
        "dtype": "float16" if setup.cache == "fp16" else "bfloat16",
        "kv_cache_dtype": CACHES.get(setup.cache, "auto"),
        "context_length": setup.longest + 64,
        "max_total_tokens": setup.slots,
        "mem_fraction_static": 0.99,  # only a limit, since the cache's size is given
        "max_running_requests": 72,  # with 64, a chunked prompt would count twice and keep the last one out
        "cuda_graph_bs_decode": [1, 4, 8, 16, 64],
        "cuda_graph_backend_prefill": "disabled",
        "chunked_prefill_size": setup.longest // 128 * 64,  # so the longest prompt comes in chunks
    }
    if setup.backend == OURS:
        options["attention_backend"] = "mixed_mla"
    elif setup.cache == "mxfp4_16":  # which fa3 cannot read
        options["attention_backend"] = setup.backend
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":  # SGLang's encoder can be captured only if compiled
            options["cuda_graph_backend_decode"] = "disabled"
    else:  # with the same prefill as ours
        options |= {"decode_attention_backend": setup.backend, "speculative_attention_mode": "decode"}
        options["speculative_draft_attention_backend"] = "fa3" if setup.drafts else None
    if setup.drafts:
        options |= {"speculative_algorithm": "NEXTN", "speculative_num_steps": setup.drafts}
        options |= {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": setup.drafts + 1}
    if setup.branches > 1:  # a random MTP layer is never right, which would leave all but the root unjudged
        tokens = min(1 + setup.drafts * setup.branches, MOST_DRAFTS)
        options |= {"speculative_algorithm": "STANDALONE", "speculative_eagle_topk": setup.branches}
        options["speculative_num_draft_tokens"] = tokens
    return options


def _write_twin(model: Path, folder: Path) -> Path:
    """The model itself, under a name that SGLang does not take for its MTP layer."""
    config = json.loads((model / "config.json").read_text())
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | NO_MTP))
    (folder / "model.safetensors").symlink_to((model / "model.safetensors").resolve())
    return folder


def _write_mtp(model: Path, folder: Path) -> Path:
    """The model's MTP layer. SGLang's always has experts, so the dense weights become each of those."""
    config, experts = json.loads((model / "config.json").read_text()), 8
    config |= {"n_routed_experts": experts, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1}
    config |= {"topk_group": 1, "topk_method": "greedy", "scoring_func": "softmax"}
    config |= {"moe_intermediate_size": config["intermediate_size"]}
    layer = f"model.layers.{config['num_hidden_layers']}."
    weights = {f"{layer}mlp.gate.weight": torch.eye(experts, config["hidden_size"], dtype=torch.bfloat16)}
    with safe_open(model / "model.safetensors", "pt") as file:
        for name in filter(lambda name: name.startswith(layer), file.keys()):
            for owner in "shared_experts", *(f"experts.{number}" for number in range(experts)):
                weights[name.replace(".mlp.", f".mlp.{owner}.")] = file.get_tensor(name).clone()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _kernels() -> int:
    """How many of ours are loaded: the library's, and the one that copies SGLang's page table."""
    tables = sys.modules.get("mixed_mla.integrations.sglang.tables")
    by_device = getattr(tables._fill, "device_caches", {}) if tables else {}  # an interpreted kernel has none
    return driver.load.cache_info().misses + sum(len(kernels) for kernels, *_ in by_device.values())


def _fill(pool: Any, first: KVCache | None, dtype: torch.dtype) -> None:
    """Random tokens in every slot. `first` is our view of the first layer, if we serve it."""
    rows, scales = pool.kv_buffer, getattr(pool, "kv_scale_buffer", None) or []
    if first is None and scales:
        first = KVCache(rows[0], "mxfp4_16", scales=scales[0], latent=pool.kv_lora_rank)
    if first is None:
        noise = torch.randn(rows[0].shape, device=rows[0].device, dtype=dtype)
        rows[0].copy_(noise.to(pool.dtype).view(rows[0].dtype))
    else:
        width = pool.kv_lora_rank + pool.qk_rope_head_dim
        for slots in torch.arange(first.data.shape[:2].numel(), device=rows[0].device).split(1 << 16):
            append(first, torch.randn(len(slots), width, device=slots.device, dtype=dtype), slots)
    for layers in rows, scales:
        for layer in layers[1:]:
            layer.copy_(layers[0])


class Engine:
    @staticmethod
    def peers(model: Model, tree: bool) -> dict[str, list[str]]:
        """Over fp8, all but FlashMLA widen the whole cache at each call: accurate, and slow."""
        if model.topk:
            return {}
        rotated: dict[str, list[str]] = {cache: [] for cache in ["mxfp4_rotated", *["int6"] * model.usual]}
        if tree or not model.usual:
            return {cache: ["fa3"] for cache in ("bf16", "fp16", "fp8")} | rotated
        plain = {"bf16": ["fa3", "flashmla", "flashinfer"], "fp16": ["fa3"], "fp8": ["fa3", "flashmla"]}
        return plain | {"mxfp4_16": ["flashinfer"]} | rotated

    def __init__(
        self, setup: Setup, folder: Callable[[], Path], before_cache: Callable[[], None], **options: Any
    ) -> None:
        """`options` are more of SGLang's arguments."""
        self._store = tempfile.TemporaryDirectory()
        os.environ |= LOCAL | CHUNKS
        os.environ |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._store.name}/store"}
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs

        load_plugins()
        if setup.backend == "flashmla" and setup.drafts:
            from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

            # Or SGLang 0.5.17 hands the draft's back end the arguments that FlashMLA takes.
            FlashAttentionBackend.decode_attention_backend_str = "fa3"
        self.setup, self.requests, engine = setup, {}, self
        self._orders: SimpleQueue[tuple[Callable[[], bool], Future[None]]] = SimpleQueue()
        self._done: Future[None] = Future()
        self._finished: Callable[[], bool] = lambda: True

        class Held(Scheduler):
            def init_memory_pools(self) -> None:
                before_cache()
                super().init_memory_pools()

            def _add_request_to_queue(self, req: Any, *more: Any, **named: Any) -> None:
                engine.requests[req.rid] = req
                super()._add_request_to_queue(req, *more, **named)

            def get_next_batch_to_run(self, *more: Any, **named: Any) -> Any:
                while engine._finished():
                    engine._done.set_result(None)
                    engine._finished, engine._done = engine._orders.get()
                return super().get_next_batch_to_run(*more, **named)

        fixed = {"skip_tokenizer_init": True, "watchdog_timeout": 1e6, "random_seed": 0, "nccl_port": 29500}
        options = fixed | _options(setup) | options
        if setup.drafts:
            write = _write_twin if options["speculative_algorithm"] == "STANDALONE" else _write_mtp
            options["speculative_draft_model_path"] = str(write(folder(), Path(self._store.name, "draft")))
        args = ServerArgs(model_path=str(folder()), **options)
        started = self._done
        Thread(target=self._serve, args=(Held, args), daemon=True).start()
        started.result()
        self.kernels_at_start = _kernels()
        if (slots := self.scheduler.max_total_num_tokens) < setup.slots - self.scheduler.page_size:
            raise RuntimeError(f"SGLang found room for {slots} tokens; expected {setup.slots}.")

    def _serve(self, scheduler: type, args: Any) -> None:
        from sglang.srt import runtime_context
        from sglang.srt.server_args import PortArgs
        from sglang.srt.utils import configure_logger

        try:
            if hasattr(args, "resolve_once"):  # from 1.0, a scheduler finds its ranks for itself
                args.resolve_once()
                own = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
                runtime_context.publish(args, role="scheduler", ranks=own)
                ranks: list[int | None] = []
            else:
                runtime_context.publish(args, role="scheduler")
                ranks = [0, 0, 0, 0, 0, 0, None]
            configure_logger(args)
            self.scheduler = scheduler(args, PortArgs.init_new(args), *ranks)
            self.scheduler.run_event_loop()
        except BaseException as error:
            self._done.set_exception(error)

    def _run_until(self, finished: Callable[[], bool]) -> None:
        """The scheduler's thread asks `finished` before each step."""
        self._orders.put((finished, done := Future[None]()))
        done.result()

    def _do(self, action: Callable[[], object]) -> None:
        def once() -> bool:
            action()
            return True

        self._run_until(once)

    def _submit(self, prompts: list[Prompt], count: int, top: int) -> list[Any]:
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
        from sglang.srt.sampling.sampling_params import SamplingParams

        unused = dict.fromkeys(
            ["input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"]
        )
        unused |= {
            "stream": False,
            "logprob_start_len": -1,
            "return_logprob": top > 0,
            "top_logprobs_num": top,
        }
        inputs = []
        for prompt in prompts:
            (greedy := SamplingParams(max_new_tokens=count, temperature=0, ignore_eos=True)).normalize(None)
            name, tokens = uuid.uuid4().hex, array("q", prompt)
            inputs.append(
                TokenizedGenerateReqInput(rid=name, input_ids=tokens, sampling_params=greedy, **unused)
            )
        self._do(lambda: self.scheduler.process_input_requests(inputs))
        return [self.requests[given.rid] for given in inputs]

    def generate(self, prompts: list[Prompt], count: int) -> list[Record]:
        requests, records = self._submit(prompts, count, TOP), []
        self._run_until(lambda: all(request.finished() for request in requests))
        for prompt, request in zip(prompts, requests, strict=True):
            assert len(request.output_ids) >= count, request.finished_reason.to_json()
            steps = zip(
                request.logprob.output_top_logprobs_idx, request.logprob.output_top_logprobs_val, strict=True
            )
            top = [list(zip(*step, strict=True)) for step in steps]
            records.append(Record(prompt=prompt, answer=list(request.output_ids[:count]), top=top[:count]))
        return records

    @contextmanager
    def _first_layer_only(self) -> Iterator[None]:
        """Prefill is not timed, and would take most of a run. Deeper layers get random tokens instead."""
        runner = self.scheduler.tp_worker.model_runner
        pool, body = runner.token_to_kv_pool, runner.model.model
        if not self.requests:
            caches = runner.attn_backend.decode_backend.caches if self.setup.backend == OURS else None
            _fill(pool, caches and caches[0], runner.dtype)
            torch.get_device_module(runner.device).synchronize()
        layers, body.end_layer = body.end_layer, 1
        yield
        body.end_layer = layers

    @contextmanager
    def decoding(self, prompts: list[Prompt]) -> Iterator[Callable[[int], int]]:
        from sglang.srt.managers.io_struct import AbortReq

        with self._first_layer_only():
            requests = self._submit(prompts, ROOM, 0)
            self._run_until(lambda: all(request.output_ids for request in requests))

        def run(steps: int) -> int:
            before, last = sum(len(x.output_ids) for x in requests), self.scheduler.forward_ct + steps
            self._run_until(lambda: self.scheduler.forward_ct >= last or any(x.finished() for x in requests))
            assert not any(x.finished() or x.retraction_count for x in requests), (
                "the batch did not stay whole"
            )
            return sum(len(x.output_ids) for x in requests) - before

        yield run
        self._do(lambda: self.scheduler.process_input_requests([AbortReq(abort_all=True)]))
        self._run_until(lambda: all(request.finished() for request in requests))

    def facts(self) -> dict[str, Any]:
        pool, requests = self.scheduler.tp_worker.model_runner.token_to_kv_pool, self.requests.values()
        return {
            "version": version("sglang"),
            "slots": self.scheduler.max_total_num_tokens,
            "cache_bytes": int(pool.get_kv_size_bytes()),
            "prefix_hits": sum(request.cached_tokens for request in requests),
            "preemptions": sum(request.retraction_count for request in requests),
            "verified": sum(request.spec_verify_ct for request in requests),
            "accepted": sum(request.spec_num_correct_drafts for request in requests),
            "compiled_while_serving": _kernels() - self.kernels_at_start,
        }

    @staticmethod
    def role(kernel: str) -> str | None:
        return next((role for role, pattern in ROLES.items() if re.search(pattern, kernel)), None)
