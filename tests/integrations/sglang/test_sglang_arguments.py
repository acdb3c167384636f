"""What SGLang's own resolution of its arguments makes of our flag."""

import subprocess
import sys

import pytest

OURS = {"attention_backend": "mixed_mla"}
INT6, FP4 = {"kv_cache_dtype": "int6"}, {"kv_cache_dtype": "fp4_mx_block16"}


def drafts(steps=3, topk=1, algorithm="NEXTN"):
    counts = {"speculative_num_steps": steps, "speculative_num_draft_tokens": steps + 1}
    return counts | {"speculative_algorithm": algorithm, "speculative_eagle_topk": topk}


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model()[1]


def test_importing_the_plug_in_imports_no_engine():
    code = "import sys, mixed_mla.integrations.sglang; sys.exit('sglang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("version", [None, "9.0.0"])
def test_nothing_changes_without_the_flag(in_sglang, folder, version):
    found = in_sglang("resolve", folder, version, kv_cache_dtype="fp8_e5m2", **drafts(topk=2))
    assert found["prefill"] == found["decode"] != "mixed_mla"
    assert (found["verify"], found["modules"]) == ("prefill", {"", ".arguments", ".small"})


def test_the_flag_leaves_prefill_to_sglangs_default(in_sglang, folder):
    stock, found = in_sglang("resolve", folder), in_sglang("resolve", folder, **OURS)
    assert (found["prefill"], found["decode"], found["verify"]) == (stock["prefill"], "mixed_mla", "decode")


def test_sglangs_finer_flags_keep_their_meaning(in_sglang, folder):
    found = in_sglang("resolve", folder, prefill_attention_backend="triton", **OURS)
    assert (found["prefill"], found["decode"], found["verify"]) == ("triton", "mixed_mla", "prefill")
    found = in_sglang("resolve", folder, decode_attention_backend="mixed_mla")
    assert (found["decode"], found["verify"]) == ("mixed_mla", "prefill")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "0.5.16"}, "SGLang 0.5.16: it is tested with .*Install one"),
        ({"version": "9.0.0"}, "SGLang 9.0.0"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2 cache.*auto.*fp8_e4m3"),
        ({"kv_cache_dtype": "nvfp4"}, "nvfp4 cache.*auto.*fp8_e4m3"),
        (INT6 | {"attention_backend": "triton"}, "int6 to another back end"),
        (INT6 | {"enable_hierarchical_cache": True}, "int6 with --enable-hierarchical-cache"),
        (INT6 | {"enable_lmcache": True}, "int6 with --enable-lmcache"),
        (INT6 | {"tp_size": 2, "dcp_size": 2}, "int6 with --dcp-size"),
        (INT6 | {"prefill_attention_backend": "triton"}, "int6 beside SGLang's triton prefill"),
        (INT6 | drafts() | {"prefill_attention_backend": "fa3"}, "--speculative-attention-mode decode"),
        (INT6 | drafts() | {"speculative_draft_attention_backend": "fa3"}, "draft-attention-backend"),
        (FP4 | {"disaggregation_mode": "decode"}, "fp4_mx_block16 with --disaggregation-mode"),
        (FP4 | {"prefill_attention_backend": "fa3"}, "fa3 prefill.*--prefill-attention-backend flashinfer"),
        (FP4 | drafts(topk=2) | {"version": "0.5.17"}, "without their scales"),
        ({"dtype": "float32"}, "float32.*--dtype"),
        (drafts(topk=8) | {"speculative_num_draft_tokens": 17}, "--speculative-num-draft-tokens 16"),
        (drafts(steps=16), "over 16 draft tokens.*--speculative-num-steps 15"),
        ({"speculative_algorithm": "NGRAM"}, "NGRAM drafts"),
        (drafts() | {"tp_size": 2, "dcp_size": 2}, "drafts over a sharded cache"),
        (drafts() | {"speculative_draft_attention_backend": "mixed_mla"}, "prefill"),
        ({"prefill_attention_backend": "mixed_mla"}, "prefill"),
        ({"decode_attention_backend": "triton"}, "prefill"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap"),
    ],
)
def test_arguments_that_we_cannot_serve_are_refused(in_sglang, folder, options, message):
    with pytest.raises(ValueError, match=message):
        in_sglang("resolve", folder, **OURS | options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_lora_rank": 384}, "384 latent and 64 rotary values; expected 128, 256 or 512 latent"),
        ({"qk_rope_head_dim": 16}, "512 latent and 16 rotary.*with 0, 32 or 64 rotary"),
        ({"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}, "sparse attention"),
        ({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}, "LlamaForCausalLM, whose"),
    ],
)
def test_models_that_we_cannot_serve_are_refused(in_sglang, tiny_model, config, message):
    with pytest.raises(ValueError, match=message):
        in_sglang("resolve", tiny_model(**config)[1], **OURS)


def test_int6_is_refused_to_a_model_of_other_widths(in_sglang, tiny_model):
    with pytest.raises(ValueError, match=r"int6 for tokens of 256 \+ 64; expected 512 \+ 0 or 512 \+ 64"):
        in_sglang("resolve", tiny_model(widths=(256, 64))[1], **OURS | INT6)


def test_a_sharded_cache_is_refused_where_sglang_would_misread_it(in_sglang, tiny_model, folder):
    sharded = OURS | {"tp_size": 2, "dcp_size": 2}
    with pytest.raises(ValueError, match=r"fa3 prefill.*--prefill-attention-backend flashinfer"):
        in_sglang("resolve", folder, "0.5.17", prefill_attention_backend="fa3", **sharded)
    _, scaled = tiny_model(llama_4_scaling={"original_max_position_embeddings": 16, "beta": 0.5})
    with pytest.raises(ValueError, match=r"llama_4_scaling.*--dcp-size"):
        in_sglang("resolve", scaled, **sharded)


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_benchmark_captures_sglangs_fp4_encoder_only_if_it_is_compiled(engines, monkeypatch, dynamo):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", str(int(not dynamo)))
    engine, model = engines("engine"), engines("model").Model(16, 1)
    for backend, captured in (engine.OURS, True), ("flashinfer", dynamo):
        options = engines("sglang_engine")._options(
            engine.Setup("sglang", model, backend, "mxfp4_16", 320, 0)
        )
        assert (options.get("cuda_graph_backend_decode") != "disabled") == captured
