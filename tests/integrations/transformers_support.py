"""Small Hugging Face models, and how to compare one that has our cache with the stock one."""

import copy

import pytest
import torch

from mixed_mla import api
from mixed_mla.testing import relative_error

transformers = pytest.importorskip("transformers")

from mixed_mla.integrations.transformers import disable, enable  # noqa: E402, F401

SMALL = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.08}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 64}
MODELS = {
    "v2": ("DeepseekV2Config", {"q_lora_rank": None}),
    "v2_yarn": ("DeepseekV2Config", {"rope_parameters": YARN, "max_position_embeddings": 2560}),
    "v3_yarn": ("DeepseekV3Config", {"rope_parameters": YARN, "max_position_embeddings": 2560}),
    "v3_narrow": ("DeepseekV3Config", {"kv_lora_rank": 96, "qk_rope_head_dim": 16, "rope_interleave": False}),
}
SIZES = {"q_lora_rank": 32, "num_key_value_heads": 4, "qk_nope_head_dim": 32, "v_head_dim": 16}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"n_group": 1, "topk_group": 1}
TOP_K = {  # with the name of the model type of its text part
    "axk2": "axk2",
    "deepseek_v32": "deepseek_v32",
    "dots3_note": "dots3_note_text",
    "glm5_next": "glm5_next_text",
    "glm_moe_dsa": "glm_moe_dsa",
    "hy_v4": "hy_v4",
    "hy_v4_vl": "hy_v4_vl_text",
    "mistral_large4": "mistral_large4_text",
}
# Relative L2 in the logits. The first two are rounding alone.
BOUNDS = {"bf16": 1e-2, "fp16": 2e-3, "fp8": 0.1, "fp8_fnuz": 0.1, "mxfp4": 0.4}
BOUNDS |= {"fp8_block": 0.1, "fp8_block_fnuz": 0.1, "int6": 0.1, "mxfp4_16": 0.4}
IDS = torch.randint(1, 97, (2, 44), generator=torch.Generator().manual_seed(3))


def build(name="v3_yarn", **changes):
    kind, options = MODELS[name]
    options = SMALL | {"q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2} | options
    options |= {"qk_nope_head_dim": 24, "v_head_dim": 16}
    config = getattr(transformers, kind)(**copy.deepcopy(options | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def config_of(kind, **options):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))


def last_attention(model):
    """The last, so that a refusal comes after other layers have had their turn."""
    return model.model.layers[-1].self_attn


def ids_for(model):
    return IDS.to(model.device)


def fill(model, length=20, **options):
    return model(ids_for(model)[:, :length], use_cache=True, **options).past_key_values


def go_on(model, cache, count=2, **options):
    """The logits of the next tokens."""
    ids = ids_for(model)[:, cache.get_seq_length() :][:, :count]
    return model(ids, past_key_values=cache, **options).logits


def steps(model):
    """The logits of each step of a left-padded batch, but for the prompt's."""
    ids = IDS.to(model.device)
    mask = torch.arange(44, device=model.device) >= ids.new_tensor([[0], [9]])
    cache, logits = model(ids[:, :40], mask[:, :40], use_cache=True).past_key_values, []
    for end in 41, 42, 44:
        logits.append(model(ids[:, 40 + len(logits) : end], mask[:, :end], past_key_values=cache).logits)
    return torch.cat(logits, 1)


def lengths(cache):
    return [layer.get_seq_length() for layer in cache.layers]


def against_stock(model, run, format="fp16", **options):
    """The error in what `run` gets from a copy of the model with our cache."""
    want = run(copy.deepcopy(model))
    return relative_error(run(enable(copy.deepcopy(model), format, **options)), want)


def assert_refused(model, cache, name, **options):
    before = lengths(cache)
    with pytest.raises(ValueError, match=name):
        go_on(model, cache, **options)
    assert lengths(cache) == before


def count_decodes(monkeypatch):
    """A list that gets the cache's format at each call."""
    calls, decode = [], api.decode
    monkeypatch.setattr(api, "decode", lambda *a, **k: calls.append(a[1].format) or decode(*a, **k))
    return calls
