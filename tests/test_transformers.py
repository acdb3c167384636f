"""Hugging Face models over our cache, and `mixed-mla quality`."""

import copy
import json

import pytest
import torch
from support import every_format

from mixed_mla import api
from mixed_mla.cli import main
from mixed_mla.testing import relative_error

transformers = pytest.importorskip("transformers")

from mixed_mla.integrations.transformers import disable, enable  # noqa: E402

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
# Relative L2 in the logits. The first two are rounding alone.
BOUNDS = {"bf16": 1e-2, "fp16": 2e-3, "fp8": 0.1, "fp8_fnuz": 0.1, "fp8_block": 0.1, "mxfp4": 0.4}


def build(name="v3_yarn", **changes):
    kind, options = MODELS[name]
    options = SMALL | {"q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2} | options
    config = getattr(transformers, kind)(**copy.deepcopy(options | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts(device, padding=(0, 7, 57)):
    mask = torch.arange(58) >= torch.tensor(padding)[:, None]
    return device.put({"input_ids": torch.randint(1, 97, mask.shape) * mask, "attention_mask": mask.long()})


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(
        **inputs, max_new_tokens=10, return_dict_in_generate=True, output_logits=True, **options
    )


def error_against_stock(model, inputs, result):
    """Of each step's logits, against those of the stock model on the same tokens."""
    disable(model)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    with torch.no_grad():
        logits = model(result.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return max(map(relative_error, result.logits, logits[:, -11:-1].unbind(1)))


@pytest.fixture
def decodes(monkeypatch):
    calls, decode = [], api.decode
    monkeypatch.setattr(api, "decode", lambda *a, **k: calls.append(a[1].format) or decode(*a, **k))
    return calls


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("rotate", [False, True])
def test_generate_gives_the_stock_logits_with_left_padding(device, decodes, name, attention, rotate):
    model, inputs = build(name, attn_implementation=attention).to(device.device), prompts(device)
    result = generate(enable(model, "fp16", rotate=rotate), inputs)
    assert decodes == ["fp16"] * 2 * 9
    assert error_against_stock(model, inputs, result) < BOUNDS["fp16"]


@every_format
def test_each_format_stays_near_the_stock_logits(device, decodes, format):
    model, inputs = build().to(device.device), prompts(device)
    result = generate(enable(model, format), inputs, do_sample=True)
    assert set(decodes) == {format}
    assert error_against_stock(model, inputs, result) < BOUNDS[format]


def test_a_bf16_model_is_as_near_to_float32_as_the_stock_one(device):
    model, inputs = build().to(device.device, torch.bfloat16), prompts(device)
    results = generate(model, inputs), generate(enable(model), inputs)
    stock, ours = (error_against_stock(model.float(), inputs, result) for result in results)
    assert ours < 1.5 * stock


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}],
    ids=["sampling", "beams", "drafts"],
)
def test_each_way_of_searching_gives_the_stock_tokens(device, options):
    model, inputs = (
        build().to(device.device),
        prompts(device, [0] if len(options) == 1 and "num_beams" not in options else [0, 9]),
    )
    want = generate(model, inputs, **options).sequences
    assert torch.equal(generate(enable(model, "fp16"), inputs, **options).sequences, want)


@every_format
@torch.no_grad()
def test_scales_move_with_their_tokens(device, format):
    model, ids = enable(build().to(device.device), format), prompts(device, [0, 0, 0])["input_ids"]
    cache = model(ids[:, :50]).past_key_values
    want = model(ids[:, 50:53], past_key_values=cache).logits
    cache.crop(-3)
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(device.put(torch.tensor([5, 4, 3, 2, 1, 0])))
    cache.batch_select_indices(device.put(torch.tensor([0, 5])))
    got = model(ids[[2, 0], 50:53], past_key_values=cache).logits
    assert relative_error(got, want[[2, 0]]) < 5e-3
    cache.reset()
    assert torch.equal(model(ids[:1], past_key_values=cache).logits, model(ids[:1]).logits)


@pytest.mark.parametrize("rotate", [False, True])
@torch.no_grad()
def test_a_second_prompt_sees_the_cached_one(device, rotate):
    model, ids = build("v3_narrow").to(device.device), prompts(device, [0, 0])["input_ids"]
    want, cache = model(ids).logits[:, 20:], transformers.DynamicCache()
    enable(model, "fp16", rotate=rotate)(ids[:, :20], past_key_values=cache)
    assert relative_error(model(ids[:, 20:], past_key_values=cache).logits, want) < BOUNDS["fp16"]


def test_disable_and_a_call_without_a_cache_give_the_stock_bits(device):
    model, inputs = build().to(device.device), prompts(device)
    want = generate(model, inputs).logits[-1], model(**inputs, use_cache=False).logits
    assert torch.equal(enable(enable(model), "mxfp4")(**inputs, use_cache=False).logits, want[1])
    twin = copy.deepcopy(model)
    for each in twin, model:
        assert not torch.equal(generate(each, inputs).logits[-1], want[0])
        disable(each)
        assert torch.equal(generate(each, inputs).logits[-1], want[0])


@torch.no_grad()
def test_a_step_that_would_pass_decode_by_is_an_error(device):
    model, ids = enable(build().to(device.device)), prompts(device, [0])["input_ids"]
    cache = model(ids).past_key_values
    disable(model)
    with pytest.raises(RuntimeError, match="own attention"):
        model(ids[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 58


def test_what_it_cannot_honour_is_named(device):
    model, inputs = enable(build(attn_implementation="eager").to(device.device)), prompts(device)
    with pytest.raises(ValueError, match="cache_implementation"):
        generate(model, inputs, cache_implementation="static")
    with pytest.raises(ValueError, match="output_attentions"):
        generate(model, inputs, output_attentions=True)
    with torch.no_grad():
        cache = model(**inputs).past_key_values
        holed = torch.nn.functional.pad(inputs["attention_mask"].flip(1), (0, 1), value=1)
        with pytest.raises(ValueError, match="padding on the left"):
            model(inputs["input_ids"][:, :1], holed, past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [58, 58]
    with pytest.raises(ValueError, match="kv_lora_rank is 640"):
        enable(build(kv_lora_rank=640))
    with pytest.raises(TypeError, match="model is a Linear"):
        enable(torch.nn.Linear(1, 1))
    model.model.layers[1].self_attn.kv_b_proj.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="kv_b_proj"):
        enable(model)


def llama(**changes):
    config = transformers.LlamaConfig(**SMALL | {"num_key_value_heads": 2, "head_dim": 64} | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture
def quality(tmp_path, capsys):
    def run(model, *options):
        from tokenizers import Tokenizer, models

        letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(97)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        assert main(["quality", str(tmp_path), "--json", str(tmp_path / "out"), *options]) == 0
        return capsys.readouterr().out, json.loads((tmp_path / "out").read_text())

    return run


@pytest.mark.parametrize("make", [build, llama])
def test_quality_ranks_the_formats_and_says_when_a_model_is_a_stand_in(quality, make):
    text, report = quality(make(), "--tokens", "170", "--window", "100", "--formats", "fp16", "fp8", "mxfp4")
    assert report["mla"] == (make is build) == ("no MLA model" not in text)
    assert report["tokens"] == 170 - 2 * 33
    bf16, fp16, fp8, _, mxfp4, _ = report["results"]
    assert (bf16["kl"], bf16["top1"]) == (0, pytest.approx(1))
    for figure in "kl", "attention_error":
        assert 0 < fp16[figure] < fp8[figure] < mxfp4[figure]


def test_the_stand_in_computes_the_models_own_attention():
    from mixed_mla.quality import measure

    model, ids = llama(), torch.randint(97, (70,))
    want = model(ids[None]).logits[0, measure.PROMPT :].log_softmax(-1).detach()
    torch.testing.assert_close(
        measure._predict(model, measure.Form("fp16", True), ids)[0], want, atol=5e-3, rtol=0
    )


def test_quality_refuses_a_model_that_does_not_fit_and_a_short_text(quality, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too short")
    for model, options, message in [
        (llama(head_dim=128), [], "do not fit one token"),
        (llama(), ["--text", str(tmp_path / "short.txt")], "--text has 9 tokens"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            quality(model, *options)
        assert message in capsys.readouterr().err
