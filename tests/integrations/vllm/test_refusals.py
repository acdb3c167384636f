"""What we cannot serve stops real vLLM while it starts, with the reason and the way out."""

import pytest

CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    ("cache", "changes", "words"),
    [
        (
            "bf16",
            {"kv_cache_dtype": "fp8_e5m2"},
            "does not read a fp8_e5m2 cache. Give --kv-cache-dtype one of",
        ),
        ("bf16", {"kv_cache_dtype": "float16"}, "Pass --dtype float16"),
        ("fp8_block", {"dtype": "float16"}, "Pass --dtype bfloat16"),
        ("bf16", {"dtype": "float32"}, "runs in torch.float32. Pass --dtype"),
        ("bf16", {"block_size": 8}, "--block-size a multiple of 16"),
        ("bf16", {"topk": 128, "block_size": 32}, "--block-size a multiple of 64"),
        ("bf16", {"widths": (256, 32)}, "256 + 32 latent and rotary values; expected 256 + 64 or 512"),
        ("bf16", {"widths": (544, 32)}, "544 + 32 latent and rotary values; expected"),
        ("fp8_block", {"widths": (256, 64)}, "holds 512 + 64 values, not 256 + 64. Choose another"),
        ("bf16", {"topk": 128, "block_size": 64, "hf_overrides": {"index_kpool": 4}}, "pools of tokens"),
        ("bf16", {"attention_config": {"use_non_causal": True}}, "non-causal attention not supported. Turn"),
        ("mxfp4", {"topk": 128, "block_size": 64}, "cannot write mxfp4_mla. Choose another"),
        ("mxfp4", {"kv_transfer_config": CONNECTOR}, "KV connector may cut pages"),
        ("int6", {"topk": 128, "block_size": 64}, "cannot write int6. Choose another"),
        ("int6", {"kv_transfer_config": CONNECTOR}, "KV connector may cut pages"),
        ("int6", {"widths": (256, 64)}, "holds 512 + 64 or 512 + 0 values, not 256 + 64"),
        ("mxfp4_rotated", {"enable_sleep_mode": True}, "Leave out --enable-sleep-mode"),
    ],
)
def test_configuration_is_refused(start, release, cache, changes, words):
    if release == "0.26" and cache in ("mxfp4", "int6", "mxfp4_rotated"):
        pytest.skip("vLLM 0.26 has no such cache")
    if release != "0.26" and changes == {"kv_cache_dtype": "float16"}:
        pytest.skip("a later vLLM refuses this by itself")
    _, result = start(cache, **changes)
    assert "mixed-mla cannot serve this configuration" in result["error"]
    assert words in result["error"]
