"""Real vLLM on the CPU, against transformers in float32. Each case is a start of the engine."""

from importlib import import_module

import pytest
import torch
from picking import picked

TOPK = 128
# The most mean error of a request's log-probabilities, in nats, against the model with an exact cache.
BOUNDS = {"bf16": 0.04, "fp16": 0.006, "fp8": 0.15, "fp8_block": 0.15, "mxfp4": 0.6}
BOUNDS |= {"int6": BOUNDS["fp8"], "mxfp4_rotated": BOUNDS["mxfp4"]}


@pytest.fixture
def serve(start):
    """Serves two rounds of prompts, and checks each request."""
    judge = import_module("judge")

    def run(cache, *, topk=0, slots=2048, **changes):
        folder, result = start(cache, topk=topk, slots=slots, **changes)
        assert "error" not in result, result["error"]
        exact = judge.load(folder).cpu()
        for layer in exact.model.layers if topk else ():
            layer.self_attn.indexer.forward = index
        errors = [judge.errors(exact, record).mean().item() for record in result["records"]]
        assert all(error <= BOUNDS[cache] for error in errors), errors
        assert result["prefix_hits"] > 0
        # The engine planned for this format's token. Only what does not fill a page is lost.
        assert slots - 64 < result["slots"] <= slots
        return result

    return run


def index(hidden_states, *given, **options):
    """transformers has no -1, but it takes a token twice as once."""
    chosen = picked(torch.arange(hidden_states.shape[1]), TOPK)
    return torch.where(chosen < 0, chosen[:, :1], chosen)[None]


def test_drafts_chunks_and_prefix_hits(serve):
    """The one that CI runs."""
    result = serve("bf16", heads=5, drafts=2)
    assert {"bf16", "paged", "single", "even", "packed"} == set(result["seen"])
    measured, serving = result["scratch"]
    assert measured > 0 == serving


@pytest.mark.parametrize("cache", ["fp16", "fp8", "fp8_block", "mxfp4"])
def test_each_cache(serve, release, cache):
    if (release, cache) == ("0.26", "mxfp4"):
        pytest.skip("vLLM 0.26 has no mxfp4_mla")
    assert serve(cache, drafts=1)["seen"][cache]


@pytest.mark.parametrize("cache", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("widths", [(256, 64), (512, 0)], ids=str)
def test_other_widths(serve, release, cache, widths):
    if release == "0.26" and (cache == "mxfp4" or widths == (512, 0)):
        pytest.skip("vLLM 0.26 has no mxfp4_mla, and no prefill for 512 + 0")
    assert {cache, "paged", "single", "even", "packed"} == set(serve(cache, widths=widths, drafts=2)["seen"])


@pytest.mark.parametrize(
    ("cache", "widths", "dtype"),
    [
        ("int6", (512, 64), "bfloat16"),
        ("int6", (512, 0), "float16"),
        ("mxfp4_rotated", (256, 64), "bfloat16"),
    ],
    ids=str,
)
def test_rotated_caches(serve, release, cache, widths, dtype):
    if release == "0.26":
        pytest.skip("vLLM 0.26 takes no new type of cache")
    seen = set(serve(cache, widths=widths, drafts=2, dtype=dtype)["seen"])
    assert seen == {cache.removesuffix("_rotated"), "rotated", "paged", "single", "even", "packed"}


def test_preempted_requests_resume(serve):
    """Four requests fill the cache, and then each needs a page."""
    lengths = [[95, 95, 95, 110], [100, 100, 100]]
    assert serve("bf16", slots=416, block_size=16, lengths=lengths)["preemptions"]


@pytest.mark.parametrize(
    ("cache", "widths"), [("bf16", (512, 64)), ("fp8_block", (512, 64)), ("fp8", (256, 64))], ids=str
)
def test_sparse_model(serve, cache, widths):
    assert {cache, "sparse", "single"} == set(
        serve(cache, topk=TOPK, widths=widths, drafts=1, slots=4096, block_size=64)["seen"]
    )


@pytest.mark.parametrize(
    ("cache", "drafts", "turn"), [("bf16", 2, 1), ("fp8", 0, 4), ("mxfp4", 1, 1), ("int6", 1, 1)]
)
def test_context_parallelism(serve, release, cache, drafts, turn):
    """Two ranks, each a spawned process. The fixture's checks are the test."""
    if release == "0.26" and cache in ("mxfp4", "int6"):
        pytest.skip("vLLM 0.26 has no such cache")
    ranks = {
        "tensor_parallel_size": 2,
        "decode_context_parallel_size": 2,
        "cp_kv_cache_interleave_size": turn,
    }
    serve(cache, heads=6, drafts=drafts, **ranks)
