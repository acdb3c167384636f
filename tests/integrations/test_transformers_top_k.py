"""The families whose indexer picks each query's tokens, with fewer picks than there are tokens."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from transformers_support import (
    BOUNDS,
    EXPERTS,
    SIZES,
    SMALL,
    TOP_K,
    against_stock,
    assert_refused,
    config_of,
    count_decodes,
    enable,
    fill,
    go_on,
    ids_for,
    last_attention,
    steps,
    transformers,
)

from mixed_mla.integrations.transformers import indexed
from mixed_mla.testing import relative_error

INDEXER = {"index_topk": 12, "index_n_heads": 8, "index_head_dim": 64}
SHARED = {"indexer_types": ["full", "shared"]}
WINDOW = {
    "layer_types": ["sliding_attention", "indexed_attention"],
    "sliding_window": 8,
    "swa_q_lora_rank": 16,
}
WINDOW |= {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
POOLED = {"layer_types": ["linear_attention", "indexed_attention"], "index_kpool": 4}
POOLED |= {"linear_head_dim": 16, "linear_num_heads": 2}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
OPTIONS = {
    "dots3_note": WINDOW,
    "glm5_next": POOLED,
    "glm_moe_dsa": SHARED,
    "hy_v4_vl": SHARED | ROTARY,
    "mistral_large4": {"no_rope_layers": [1, 0]},
}
ONE_LAYER = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
served = pytest.mark.skipif(not indexed.IS_AVAILABLE, reason="this transformers caches expanded keys")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Head(torch.nn.Module):
    """Some families have a head only together with their vision part."""

    def __init__(self, body):
        super().__init__()
        self.model = body

    device = property(lambda self: self.model.device)

    def forward(self, *args, **kwargs):
        result = self.model(*args, **kwargs)
        result.logits = result.last_hidden_state
        return result


def build(kind, device, **changes):
    options = SMALL | SIZES | EXPERTS | INDEXER | {"mlp_layer_types": ["dense"] * 2} | OPTIONS.get(kind, {})
    config = config_of(TOP_K[kind], **options | changes)
    name, family = type(config).__name__, import_module(f"transformers.models.{kind}")
    whole = getattr(family, name.replace("Config", "ForCausalLM"), None)
    model = whole(config) if whole else Head(getattr(family, name.replace("Config", "Model"))(config))
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "index_kpool_compress_gate", "index_kpool_compress_ape")):
            parameter.normal_(2 if name.endswith("sinks") else 0, 0.5)
    return model.to(device.device).eval()


def with_like_picks(model, run, format="fp16", **options):
    """As `against_stock`, but our indexers get the stock ones' inputs: rounding could tip a close choice.

    They still run, over the keys that our cache has kept for them.
    """
    inputs, stock, ours = [], copy.deepcopy(model), enable(copy.deepcopy(model), format, **options)

    def record(_, args, kwargs):
        inputs.append({name: kwargs[name] for name in ("hidden_states", "q_resid") if name in kwargs})

    for each, hook in (stock, record), (ours, lambda _, args, kwargs: (args, kwargs | inputs.pop(0))):
        for name, module in each.named_modules():
            if name.endswith(".indexer"):
                module.register_forward_pre_hook(hook, with_kwargs=True)
    want = run(stock)
    assert inputs
    return relative_error(run(ours), want)


@served
@pytest.mark.parametrize("kind", TOP_K)
def test_a_family_gives_the_stock_logits_of_a_padded_batch(device, monkeypatch, kind):
    model, decodes = build(kind, device), count_decodes(monkeypatch)
    assert with_like_picks(model, steps) < BOUNDS["fp16"]
    assert len(decodes) == 3 * (1 if "layer_types" in OPTIONS.get(kind, {}) else 2)


@served
@pytest.mark.parametrize("indexer", ["full", "shared"])
def test_a_layer_may_read_an_earlier_ones_tokens(device, monkeypatch, indexer):
    sharing = {"no_rope_layers": [1, 1], "kv_source_layers": [0, 0], "indexer_types": ["full", indexer]}
    model, decodes = build("mistral_large4", device, **sharing), count_decodes(monkeypatch)
    assert with_like_picks(model, steps) < BOUNDS["fp16"]
    assert len(decodes) == 6


@served
@pytest.mark.parametrize(
    ("format", "attention"), [("fp8", "eager"), ("fp8_block", "sdpa"), ("mxfp4", "sdpa")]
)
def test_other_formats_stay_near_the_stock_logits(device, format, attention):
    model = build("deepseek_v32", device, attn_implementation=attention)
    assert with_like_picks(model, steps, format) < BOUNDS[format]


@served
@pytest.mark.parametrize("kind", ["deepseek_v32", "dots3_note", "glm5_next", "hy_v4"])
def test_picks_within_a_window_are_read_in_16_bits(device, kind):
    model = build(kind, device)
    whole, part = (with_like_picks(model, steps, "mxfp4", window=window) for window in (44, 8))
    assert whole < BOUNDS["bf16"] and whole < part < with_like_picks(model, steps, "mxfp4")


@served
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_reorders_and_crops_the_indexers_keys_too(device, options):
    def run(model):
        ids = ids_for(model)[:, :15].repeat(1, 2)[: 2 if "num_beams" in options else 1]
        mask = torch.arange(30, device=ids.device) >= ids.new_tensor([[4], [0]])[: len(ids)]
        logged = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
        return torch.cat(model.generate(ids, attention_mask=mask.long(), **logged, **options).logits)

    assert with_like_picks(build("deepseek_v32", device), run) < BOUNDS["fp16"]


POOLED_ALONE = ONE_LAYER | {"layer_types": ["indexed_attention"]}
alone = pytest.mark.parametrize(
    ("kind", "changes"), [("deepseek_v32", ONE_LAYER), ("glm5_next", POOLED_ALONE)], ids=["tokens", "pools"]
)


@served
@alone
def test_a_cache_is_cropped_reordered_and_given_a_second_turn(device, kind, changes):
    def run(model):
        cache, ids = transformers.DynamicCache(config=model.model.config), ids_for(model)
        cache.activate_past_recording()  # before the first pass, as `generate` does
        fill(model, past_key_values=cache)
        model(ids[:, -7:], past_key_values=cache)
        cache.crop(-5)
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(ids.new_tensor([3, 2, 1, 0]))
        cache.batch_select_indices(ids.new_tensor([0, 2]))
        mask = torch.ones_like(ids)
        mask[0, 22:26] = 0
        turns = [go_on(model, cache, n, attention_mask=mask[:, :end]) for n, end in ((18, 40), (3, 43))]
        return torch.cat(turns, 1)[:, 4:]

    assert against_stock(build(kind, device, **changes), run) < BOUNDS["fp16"]


@served
@alone
def test_a_copy_or_a_failed_pass_leaves_the_indexers_keys_as_they_were(device, kind, changes):
    model = enable(build(kind, device, **changes))
    want, cache = go_on(model, fill(model, 22), 7), fill(model, 22)
    copies = [
        pickle.loads(pickle.dumps(cache)),
        transformers.Cache(layers=[copy.copy(layer) for layer in cache.layers]),
    ]
    with pytest.raises(ValueError, match="softcap"):
        model(ids_for(model)[:, -7:], past_key_values=cache, softcap=1.0)
    assert all(torch.equal(go_on(model, each, 7), want) for each in (cache, *copies))
    cache.crop(0)
    cache.reset()
    assert torch.equal(go_on(model, fill(model, 22, past_key_values=cache), 7), want)


@served
@alone
def test_a_pass_that_is_run_again_for_an_fp8_scale_indexes_its_tokens_once(
    device, monkeypatch, kind, changes
):
    def run(model):
        cache = fill(model, 22)
        last_attention(model).kv_a_layernorm.weight.mul_(16)
        go_on(model, cache, 3)
        streams = cache.layers[0].compressed_states, cache.layers[0].compression_tails
        return torch.cat([tensor.flatten() for stream in streams for tensor in stream.values()])

    decodes = count_decodes(monkeypatch)
    assert against_stock(build(kind, device, **changes), run, "fp8") == 0
    assert len(decodes) == 2


@served
def test_padding_has_no_say_in_an_fp8_scale(device):
    def run(model):
        norm = last_attention(model).kv_a_layernorm
        with norm.register_forward_hook(lambda _, args, out: out.where(mask[:, :20, None], out * 1e7)):
            cache = fill(model, attention_mask=mask[:, :20])
        return go_on(model, cache, attention_mask=mask)

    mask = device.put(torch.arange(22) >= torch.tensor([[5], [0]]))
    assert against_stock(build("deepseek_v32", device, **ONE_LAYER), run, "fp8") < BOUNDS["fp8"]


@served
def test_a_pick_counts_once_and_never_reaches_another_sequence(device):
    def run(model):
        cache = fill(model)
        picks = ids_for(model).new_tensor([3, 19, 3, -7, 70, 21, 5]).expand(2, 1, -1)
        last_attention(model).indexer.register_forward_hook(lambda *_: picks)
        return go_on(model, cache, 1)

    assert against_stock(build("deepseek_v32", device, **ONE_LAYER), run) < BOUNDS["fp16"]


@served
def test_what_decode_would_compute_otherwise_is_refused(device, monkeypatch):
    model = enable(build("hy_v4", device, **ONE_LAYER))
    cache, module = fill(model), last_attention(model)
    module.kv_b_proj.bias = torch.nn.Parameter(module.sinks.new_zeros(192))
    assert_refused(model, cache, "has a bias")
    module.kv_b_proj.bias, model.config._attn_implementation = None, "sdpa"
    assert_refused(model, cache, "attn_implementation is 'sdpa'")
    model.config._attn_implementation = "eager"
    family = import_module(type(module).__module__)
    monkeypatch.setattr(family, "build_attention_mask_from_topk", lambda *_, **__: torch.zeros(()))
    assert_refused(model, cache, "not given just the indices")
    with pytest.raises(ValueError, match="'hy_v4', does not attend as decode would"):
        enable(model)


@served
def test_a_window_cannot_be_put_back_after_a_failed_pass(device):
    model = enable(build("dots3_note", device))
    cache = fill(model)
    with pytest.raises(ValueError, match="softcap"):
        go_on(model, cache, softcap=1.0)
    assert_refused(model, cache, "sliding windows")


def test_a_release_that_caches_expanded_keys_is_refused_by_name(device, monkeypatch):
    monkeypatch.setattr(indexed, "IS_AVAILABLE", False)
    with pytest.raises(ValueError, match=r"'deepseek_v32', has an indexer.*Upgrade transformers"):
        enable(build("deepseek_v32", device))
