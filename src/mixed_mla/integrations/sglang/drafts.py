"""The back ends of a draft model, which SGLang takes from closed lists and not from its registry."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .arguments import resolved
from .backend import Backend

FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory"


class Steps:
    """A back end for each of a draft's forward passes. Its first tokens are known, and need none."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [Backend(runner, drafted) for drafted in range(1, steps)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        pass


class CatchUp(HybridAttnBackend):
    """For the pass in which a draft model takes in the verified chain. SGLang sends its prefill here too."""

    def _select_backend(self, forward_mode: Any) -> Any:
        return (
            self.decode_backend
            if forward_mode.is_draft_extend_v2()
            else super()._select_backend(forward_mode)
        )


def _steps(original: Callable[[Any], Any], factory: Any) -> Any:
    if factory.draft_attn_backend or factory.speculative_num_steps <= 1:
        return original(factory)
    return Steps(factory.draft_model_runner, factory.speculative_num_steps)


def _catch_up(original: Callable[[Any], Any], factory: Any) -> Any:
    runner = factory.draft_model_runner
    if factory.draft_attn_backend or resolved(runner.server_args).speculative_attention_mode != "decode":
        return original(factory)
    if runner.device == "cuda":
        from sglang.srt.layers.attention.flashmla_backend import FlashMLABackend

        FlashMLABackend.register(CatchUp)  # SGLang captures this pass only for the classes that it lists
    return CatchUp(runner, runner.attn_backend.prefill_backend, runner.attn_backend.decode_backend)


@cache
def install() -> None:
    HookRegistry.register(f"{FACTORY}.create_decode_backend", _steps, HookType.AROUND)
    HookRegistry.register(f"{FACTORY}.create_draft_extend_backend", _catch_up, HookType.AROUND)
    HookRegistry.apply_hooks()
