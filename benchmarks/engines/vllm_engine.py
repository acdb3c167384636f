"""vLLM in this process, with its defaults: torch.compile, graphs, chunked prefill and a prefix cache."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import workload
from engine import OURS, Record, Setup
from model import Model

from mixed_mla import append
from mixed_mla.backends.cuda import driver
from mixed_mla.formats import Widths
from mixed_mla.integrations.vllm import NAME, caches

CACHES = {"bf16": "auto", "fp16": "auto", "fp8": "fp8", "fp8_block": "fp8_ds_mla", "mxfp4": "mxfp4_mla"}
CACHES |= {"int6": "int6", "mxfp4_rotated": "mxfp4_rotated"}
DENSE_PEERS = {"bf16": ["FLASH_ATTN_MLA"], "fp16": ["FLASH_ATTN_MLA"], "fp8": ["FLASHMLA"], "fp8_block": []}
NARROW_PEERS = {"bf16": ["FLASH_ATTN_MLA"], "fp16": ["FLASH_ATTN_MLA"], "fp8": ["TRITON_MLA"]}
SPARSE_PEERS = {"bf16": ["FLASHMLA_SPARSE"], "fp8": [], "fp8_block": ["FLASHMLA_SPARSE"]}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # sampling is greedy
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
MOST_REQUESTS = 64


def arguments(setup: Setup, folder: Path) -> dict[str, Any]:
    """Of `vllm.LLM`."""
    backend = NAME if setup.backend == OURS else setup.backend
    sizes = {
        requests * (1 + drafts) for requests in (1, 4, 8, 16, MOST_REQUESTS) for drafts in (0, setup.drafts)
    }
    own = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "attention_backend": backend,
        "dtype": "float16" if setup.cache == "fp16" else "bfloat16",
        "kv_cache_dtype": CACHES[setup.cache],
        "kv_cache_memory_bytes": setup.cache_bytes,
        "gpu_memory_utilization": 0.01,  # only checked at the start, since the cache's size is given
        "max_model_len": setup.longest,
        "max_num_seqs": MOST_REQUESTS,
        "max_num_batched_tokens": 1024,  # so that long prompts come in chunks
        "compilation_config": {"cudagraph_capture_sizes": sorted(sizes)},
    }
    if setup.drafts:
        # A random MTP layer is never right. Its drafts are accepted by lot, so that their rows are judged.
        own["speculative_config"] = {
            "method": "mtp",
            "num_speculative_tokens": setup.drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": 1 + 0.6 * setup.drafts,
        } | ({} if setup.backend == OURS else {"attention_backend": backend})
    return own


class Engine:
    @staticmethod
    def peers(model: Model, tree: bool) -> dict[str, list[str]]:
        """On Hopper. vLLM has no tree drafts."""
        if tree:
            return {}
        if model.topk:
            return SPARSE_PEERS if model.usual else {"bf16": [], "fp8": []}
        small = ["mxfp4", "mxfp4_rotated", *["int6"] * model.usual]
        return (DENSE_PEERS if model.usual else NARROW_PEERS) | (
            {} if version("vllm").startswith("0.26.") else {cache: [] for cache in small}
        )

    @staticmethod
    def role(kernel: str) -> str | None:
        if kernel == "append" or "concat_and_cache" in kernel:
            return "append"
        theirs = "FlashAttnFwd", "flash_fwd", "get_mla_metadata", "prepare_varlen"
        return (
            "attention"
            if kernel in ("decode", "attend", "combine") or any(x in kernel for x in theirs)
            else None
        )

    def __init__(
        self, setup: Setup, folder: Callable[[], Path], before_cache: Callable[[], None], **changes: Any
    ) -> None:
        os.environ.update(ENVIRONMENT | os.environ)
        import vllm
        from vllm.model_executor.models import registry
        from vllm.v1.executor.abstract import Executor
        from vllm.v1.sample.ops import topk_topp_sampler

        def allocate_in_turn(*given: Any, allocate: Any = Executor.initialize_from_config) -> Any:
            torch.cuda.empty_cache()
            before_cache()
            return allocate(*given)

        Executor.initialize_from_config = allocate_in_turn
        registry._run_in_subprocess = lambda inspect: inspect()  # spares a second import of vLLM
        topk_topp_sampler.HAS_TRITON = False  # sampling is greedy, and 0.36 compiles its filter for a minute
        # Engines that start together must not compile into one folder.
        os.environ.setdefault("VLLM_CACHE_ROOT", str(folder().parent / f"{setup.name}.cache"))
        self.setup, self.llm = setup, vllm.LLM(**arguments(setup, folder()) | changes)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.kernels_at_start, self.prefix_hits, self.filled = driver.load.cache_info().misses, 0, False

    def generate(self, prompts: list[workload.Prompt], count: int) -> list[Record]:
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, logprobs=workload.TOP, detokenize=False
        )
        outputs = self.llm.generate([{"prompt_token_ids": x} for x in prompts], greedy, use_tqdm=False)
        records = []
        for prompt, output in zip(prompts, outputs, strict=True):
            (answer,) = output.outputs
            # An accepted draft is listed too, though it may be far from likely.
            top = [
                [(token, x.logprob) for token, x in step.items() if x.rank <= workload.TOP]
                for step in answer.logprobs
            ]
            records.append(Record(prompt=prompt, answer=list(answer.token_ids), top=top))
            self.prefix_hits += output.num_cached_tokens
        return records

    @torch.inference_mode()
    def fill(self) -> None:
        """Random tokens in every slot, in place of a prefill that would take far longer than the timing."""
        if self.setup.model.topk:
            raise NotImplementedError("A sparse model cannot be timed: its indexer's cache would be empty.")
        first, *others = self.core.vllm_config.compilation_config.static_forward_context.values()
        widths = Widths(self.setup.model.latent, self.setup.model.rotary)
        cache = caches.wrap(first.kv_cache, first.kv_cache_dtype, first._k_scale, widths)
        for slots in torch.arange(cache.data.shape[:2].numel(), device=cache.data.device).split(1 << 16):
            append(cache, torch.randn(len(slots), widths.total, device=slots.device), slots)
        for layer in others:
            layer.kv_cache.copy_(first.kv_cache)
        self.filled = True

    @contextmanager
    def decoding(self, prompts: list[workload.Prompt]) -> Iterator[Callable[[int], int]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if not self.filled:
            self.fill()
        engine, names = self.llm.llm_engine, [str(number) for number in range(len(prompts))]
        options = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        for name, prompt in zip(names, prompts, strict=True):
            greedy = SamplingParams(temperature=0, max_tokens=workload.ROOM, **options)
            engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        for request in self.core.scheduler.requests.values():
            request.num_computed_tokens = request.num_prompt_tokens - 1  # as when a cache is transferred

        def step(count: int) -> int:
            return sum(len(output.outputs[0].token_ids) for _ in range(count) for output in engine.step())

        step(2)
        yield step
        if (running := len(self.core.scheduler.running)) != len(prompts):
            raise RuntimeError(f"{running} requests were still decoding; expected {len(prompts)}.")
        engine.abort_request(names)
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            engine.step()

    def facts(self) -> dict[str, Any]:
        plan = self.core.scheduler.kv_cache_config
        return {
            "version": version("vllm"),
            "slots": plan.num_blocks * self.core.vllm_config.cache_config.block_size,
            "cache_bytes": self.setup.cache_bytes,
            "prefix_hits": self.prefix_hits,
            "compiled_while_serving": driver.load.cache_info().misses - self.kernels_at_start,
        }
