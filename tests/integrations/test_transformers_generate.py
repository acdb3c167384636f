"""Hugging Face models over our cache: `enable`, `disable` and `generate`."""

import ast
import copy
import inspect
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import every_format
from transformers_support import (
    BOUNDS,
    MODELS,
    build,
    count_decodes,
    disable,
    enable,
    fill,
    go_on,
    lengths,
    transformers,
)

from mixed_mla.testing import relative_error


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
    return count_decodes(monkeypatch)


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
    with pytest.raises(ValueError, match="kv_lora_rank is 640"):
        enable(build(kv_lora_rank=640))
    with pytest.raises(TypeError, match="model is a Linear"):
        enable(torch.nn.Linear(1, 1))
    model.model.layers[1].self_attn.kv_b_proj.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="kv_b_proj"):
        enable(model)


@pytest.mark.parametrize("format", ["fp16", "fp8"])
@pytest.mark.parametrize("chunk", [5, 20])
def test_a_prompt_may_come_in_chunks_of_which_some_are_all_padding(device, format, chunk):
    model, inputs = build().to(device.device), prompts(device, [0, 23])
    result = generate(enable(model, format), inputs, prefill_chunk_size=chunk)
    assert error_against_stock(model, inputs, result) < BOUNDS[format]


@pytest.mark.parametrize("format", ["fp16", "fp8", "mxfp4"])
@pytest.mark.parametrize("turn", [6, 20])
def test_a_second_turn_of_a_padded_batch(device, format, turn):
    """Its padding comes after cached tokens. A short turn is itself a decode step."""
    model, inputs = enable(build().to(device.device), format), prompts(device)
    first, added = generate(model, inputs), prompts(device, [58 - turn, 55, 57])
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    inputs = {
        name: torch.cat([before, added[name][:, -turn:]], 1)
        for name, before in (("input_ids", first.sequences), ("attention_mask", mask))
    }
    result = generate(model, inputs, past_key_values=first.past_key_values)
    assert error_against_stock(model, inputs, result) < BOUNDS[format]


def test_an_assistant_may_have_our_cache_too(device):
    model, inputs = build().to(device.device), prompts(device, [0])
    want, assistant = generate(model, inputs).sequences, enable(copy.deepcopy(model), "mxfp4")
    assert torch.equal(generate(enable(model, "fp16"), inputs, assistant_model=assistant).sequences, want)


def test_continuous_batching_is_refused_by_name(device):
    model, inputs = enable(build().to(device.device)), prompts(device, [0])
    with pytest.raises(ValueError, match="generate_batch"):
        model.generate_batch([[1, 2, 3]], max_new_tokens=2)
    with pytest.raises(ValueError, match="cache_implementation='paged'"):
        model.generate(inputs["input_ids"], max_new_tokens=2, cache_implementation="paged")
    disable(model)
    assert "init_continuous_batching" not in vars(model)


@torch.no_grad()
def test_the_body_alone_takes_its_arguments_as_before(device, decodes):
    body, ids = build().model.to(device.device), prompts(device, [0])["input_ids"]
    want, signature = body(ids).last_hidden_state[:, -1:], inspect.signature(body.forward)
    assert inspect.signature(enable(body, "fp16").forward) == signature
    _, cache = body.forward(ids[:, :-1], return_dict=False)
    assert relative_error(body.forward(ids[:, -1:], None, None, cache)[0], want) < BOUNDS["fp16"]
    assert decodes == ["fp16"] * 2


@torch.no_grad()
def test_a_pickled_model_keeps_its_format(device, decodes):
    model = enable(build().to(device.device), "fp8")
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(go_on(twin, fill(twin)), go_on(model, fill(model)))
    assert decodes == ["fp8"] * 4


@pytest.mark.compiles
@torch.no_grad()
def test_a_step_compiles_to_one_graph_that_still_reads_the_mask(device):
    model = enable(build(num_hidden_layers=1).to(device.device), "fp8")
    mask, cache = device.put(torch.arange(22) >= torch.tensor([[0], [5]])), fill(model)
    want = go_on(model, copy.deepcopy(cache), attention_mask=mask)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="padding on the left"):
        go_on(compiled, cache, attention_mask=mask.flip(1))
    assert lengths(cache) == [20]
    assert relative_error(go_on(compiled, cache, attention_mask=mask), want) < 1e-5
    assert lengths(cache) == [22]


@pytest.mark.compiles
@torch.no_grad()
def test_a_growing_length_compiles_no_more_graphs(device):
    torch.compiler.reset()
    model, graphs = enable(build(num_hidden_layers=1).to(device.device)), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    cache, twin = fill(model), fill(model)
    for _ in range(5):
        assert relative_error(go_on(compiled, cache, 1), go_on(model, twin, 1)) < 1e-5
    assert len(graphs) == 2  # for the first length, and for any


@torch.no_grad()
def test_the_example_prints_the_tokens_of_the_stock_logits(capsys, monkeypatch, decodes):
    monkeypatch.setattr(sys, "argv", ["generate.py"])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))
    model, printed = names["model"], ast.literal_eval(capsys.readouterr().out)
    assert decodes == ["fp8"] * 2 * 15
    options = {"max_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
    logits = torch.cat(model.generate(names["ids"].to(model.device), **options).logits)
    assert printed == names["ids"][0].tolist() + logits.argmax(1).tolist()
    disable(model)
    want = model.float()(torch.tensor([printed[:-1]], device=model.device)).logits[0, 19:]
    assert relative_error(logits, want) < 0.03
