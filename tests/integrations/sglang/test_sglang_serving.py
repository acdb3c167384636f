"""SGLang's scheduler and model, over our back end, against transformers in float32."""

from functools import cache

import pytest
import torch

from mixed_mla.integrations.rotation import turn
from mixed_mla.testing import relative_error

GPU = torch.cuda.is_available()
LENGTHS, ANSWER = [1, 15, 16, 63, 64, 130, 200], 24  # prefill comes in chunks of 128
USUAL = 512, 64
OWN = "fa3" if GPU else "torch_native"


@pytest.fixture(scope="module")
def serve(engines, tiny_model, in_sglang):
    """Two rounds of prompts, of which the second extends the first."""
    engine, judge, prompt = engines("engine"), engines("judge"), engines("workload").prompt
    rounds = [[prompt(seed, length + extra) for seed, length in enumerate(LENGTHS)] for extra in (0, 20)]

    def run(cache="bf16", *, backend=engine.OURS, heads=4, widths=USUAL, config=None, **options):
        model, folder = tiny_model(heads, widths, **config or {})
        sizes = {name: options.pop(name) for name in ("slots", "drafts", "branches") if name in options}
        setup = engine.Setup("sglang", model, backend, cache, 320, **{"slots": 4096} | sizes)
        found = in_sglang("serve", setup, folder, rounds, ANSWER, **options)
        assert found["compiled_while_serving"] == 0
        return found | judge.verdict(reference := judge.load(folder), found["records"]) | {"model": reference}

    return run


@pytest.fixture(scope="module")
def most_error(serve):
    @cache
    def most(cache="bf16", heads=4, widths=USUAL):
        own = "flashinfer" if GPU and cache == "mxfp4_16" else OWN
        return 1.1 * serve(cache, backend=own, heads=heads, widths=widths)["mean"]

    return most


@torch.no_grad()
def right_drafts(found, steps):
    """How many a float32 model gets right when, as in SGLang, it drafts without a prompt's first token."""
    model, right = found["model"], 0
    for record in found["records"]:
        text = torch.tensor([record["prompt"][1:] + record["answer"]], device=model.device)
        hits = (model(text[:, :-1]).logits[0, 1 - ANSWER :].argmax(-1) == text[0, 1 - ANSWER :]).tolist()
        while hits:
            run = [*hits[:steps], False].index(False)
            right, hits = right + run, hits[run + 1 :]
    return right


@pytest.mark.parametrize(("cache", "heads", "page_size"), [("bf16", 4, 1), ("fp16", 5, 16), ("fp8", 12, 64)])
def test_decode_is_as_accurate_as_sglangs_own(serve, most_error, cache, heads, page_size):
    found = serve(cache, heads=heads, page_size=page_size)
    assert found["mean"] <= most_error(cache, heads)
    assert found["prefix_hits"] > 0
    assert set(found["passes"]) == {"DECODE"}


@pytest.mark.parametrize(
    ("cache", "widths"),
    [("bf16", (256, 64)), ("fp8", (256, 32)), ("fp16", (128, 64)), ("bf16", (512, 0))],
    ids=str,
)
def test_other_widths(serve, most_error, cache, widths):
    found = serve(cache, widths=widths, page_size=16)
    assert found["mean"] <= most_error(cache, 4, widths)
    assert set(found["passes"]) == {"DECODE"}


@pytest.mark.parametrize(
    ("cache", "like", "options"),
    [
        ("mxfp4_16", "mxfp4_16", {"page_size": 16}),
        ("mxfp4_16", "mxfp4_16", {"drafts": 2}),
        ("int6", "fp8", {"page_size": 16, "drafts": 2}),
        ("int6", "fp8", {"drafts": 2, "branches": 3}),
        ("int6", "fp8", {"widths": (512, 0)}),
        ("mxfp4_rotated", "mxfp4_16", {"drafts": 2, "branches": 3}),
    ],
    ids=str,
)
def test_a_small_cache_is_as_accurate_as_sglangs_own_of_its_class(serve, most_error, cache, like, options):
    found = serve(cache, **options)
    assert found["mean"] <= most_error(like, 4, options.get("widths", USUAL))
    assert found["prefix_hits"] > 0
    assert ("TARGET_VERIFY" if "drafts" in options else "DECODE") in found["passes"]
    assert "branches" not in options or found["accepted"] > found["verified"] / 2  # and so were moved


@pytest.mark.parametrize(
    ("cache", "widths", "size", "bound"),
    [("int6", USUAL, 448, 0.03), ("mxfp4_rotated", (256, 32), 160, 0.13), ("mxfp4_16", USUAL, 324, 0.13)],
    ids=str,
)
def test_prefill_and_decode_see_the_same_tokens_in_a_small_pool(
    engines, tiny_model, in_sglang, cache, widths, size, bound
):
    engine, (model, folder) = engines("engine"), tiny_model(widths=widths)
    tokens = torch.randn(9, sum(widths)).bfloat16()
    found = in_sglang(
        "through_pool", engine.Setup("sglang", model, engine.OURS, cache, 320, 0), folder, tokens
    )
    stored, layer = (torch.from_numpy(found[name]) for name in ("stored", "layer"))
    assert found["in_place"] and 0 <= 3_000_000 // (2 * size) - found["slots"] < 32
    assert (
        found["cache_bytes"] == (found["slots"] + 16) * 2 * size or cache == "mxfp4_16"
    )  # its count has no scales
    assert relative_error(layer, tokens) < bound
    if cache == "mxfp4_16":
        assert torch.equal(stored, layer)  # as SGLang itself decodes what it wrote
    else:
        assert relative_error(stored, turn(tokens)) < bound
        assert relative_error(torch.from_numpy(found["gathered"]), layer) < 2**-8
        assert found["threshold"] == 0


def test_minicpm3(serve):
    """It has a module of its own in SGLang, which joins a query's parts and has no twin for prefill."""
    pytest.importorskip("transformers.models.minicpm3")
    config = {
        "architectures": ["MiniCPM3ForCausalLM"],
        "model_type": "minicpm3",
        "num_nextn_predict_layers": 0,
    }
    config |= {"rope_scaling": None, "scale_emb": 1, "dim_model_base": 512, "tie_word_embeddings": False}
    ours, own = (serve(widths=(256, 32), config=config, **choice) for choice in ({}, {"backend": OWN}))
    assert ours["mean"] <= 1.1 * own["mean"] < 0.05
    with pytest.raises(ValueError, match="mxfp4_rotated for MiniCPM3AttentionMLA"):
        serve("mxfp4_rotated", widths=(256, 32), config=config)
    assert set(ours["passes"]) == {"DECODE"}


def test_mtp_drafts_are_made_and_verified_by_us(serve, most_error):
    found = serve(drafts=3, page_size=16)
    assert found["mean"] <= most_error()
    assert {"TARGET_VERIFY", "DRAFT_EXTEND_V2", "DECODE+", "DECODE++"} <= set(found["passes"])


def test_a_model_accepts_its_own_drafts(serve, most_error):
    """Random MTP weights are never right, which leaves chains that advance by several tokens to this test."""
    found = serve(drafts=3, speculative_algorithm="STANDALONE")
    assert found["mean"] <= most_error()
    assert found["accepted"] > 0.9 * right_drafts(found, 3) > found["verified"]


@pytest.mark.parametrize(("page_size", "widths"), [(1, USUAL), (16, (256, 64))], ids=str)
def test_a_tree_of_drafts_is_accepted_further_than_a_chain(serve, most_error, page_size, widths):
    # SGLang admits pages under a tree only beside a back end that it lists, as its default on a card is.
    listed = {"attention_backend": "triton", "prefill_attention_backend": OWN}
    listed |= {"decode_attention_backend": "mixed_mla", "speculative_attention_mode": "decode"}
    found = serve(drafts=3, branches=3, widths=widths, page_size=page_size, **{} if GPU else listed)
    assert found["mean"] <= most_error("bf16", 4, widths)
    assert found["accepted"] > right_drafts(found, 3)
    assert {"TARGET_VERIFY", "DRAFT_EXTEND_V2", "DECODE+", "DECODE++"} <= set(found["passes"])
    assert GPU or found["passes"]["forked"]


def test_an_mtp_layer_drafts_a_tree(serve, most_error):
    found = serve(drafts=2, branches=8, speculative_algorithm="NEXTN")  # of 16 tokens, the most
    assert found["mean"] <= most_error()
    assert GPU or found["passes"]["forked"]


def test_sglang_may_keep_verifying_and_drafting(serve, most_error):
    if not GPU:
        pytest.skip("none of SGLang's own back ends verifies drafts on this CPU")
    found = serve(drafts=2, prefill_attention_backend=OWN, speculative_draft_attention_backend=OWN)
    assert found["mean"] <= most_error()
    assert not found["passes"].keys() - {"DECODE"}


def test_preempted_requests_resume(serve, most_error):
    found = serve(slots=340, schedule_conservativeness=0.01, preempt_every=16)
    assert found["preemptions"] > 0
    assert found["mean"] <= most_error()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_batches_beyond_the_largest_graph_run_eagerly(serve, most_error):
    found = serve(drafts=3, cuda_graph_bs_decode=[2], speculative_algorithm="STANDALONE")
    assert found["mean"] <= most_error()
    assert found["accepted"] > 0.9 * right_drafts(found, 3) > found["verified"]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.compiles
def test_torch_compile(serve, most_error):
    found = serve("fp8", enable_torch_compile=True, cuda_graph_bs_decode=[8])
    assert found["dynamo_graphs"] > 0
    assert found["mean"] <= most_error("fp8")


@pytest.mark.skipif(GPU, reason="SGLang's default back end on a GPU drops this scale")
def test_queries_that_grow_with_position_are_scaled(serve):
    """transformers' DeepSeek has no such scale, so SGLang's own back end is the judge."""
    config = {"llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.5}}
    ours, own = (serve(config=config, **choice) for choice in ({}, {"backend": OWN}))
    assert ours["mean"] > 0.5  # the scale matters
    second = [[x["top"][1][0][1] for x in found["records"]] for found in (ours, own)]  # decode's first token
    assert (torch.tensor(second[0]) - torch.tensor(second[1])).abs().mean() < 0.05


def test_the_cache_leaves_room_for_our_scratch(engines, tiny_model, in_sglang):
    engine, (model, folder) = engines("engine"), tiny_model()
    found = in_sglang("budget", engine.Setup("sglang", model, engine.OURS, "bf16", 320, 4096), folder)
    assert found["offered"] - found["given"] >= found["scratch"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_scale": torch.tensor(0.5)}, "scale for layer 1.*--kv-cache-dtype bf16"),
        ({"logit_cap": 30.0}, "layer 1, which caps"),
        ({"sliding_window_size": 128}, "layer 1, .* sliding window"),
    ],
)
def test_a_layer_that_we_would_misread_is_refused(engines, tiny_model, in_sglang, change, message):
    engine, (model, folder) = engines("engine"), tiny_model()
    with pytest.raises(ValueError, match=message):
        in_sglang(
            "with_layer", engine.Setup("sglang", model, engine.OURS, "fp8", 320, 4096), folder, **change
        )
