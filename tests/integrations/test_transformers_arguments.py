"""Masks, positions, flags and autograd: each has the stock model's effect, or is refused by name."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask
from transformers_support import (
    BOUNDS,
    against_stock,
    assert_refused,
    build,
    enable,
    fill,
    go_on,
    ids_for,
    last_attention,
)

from mixed_mla.testing import relative_error

# For 2 new tokens after 20.
REAL = torch.arange(22) >= torch.tensor([[0], [9]])
CAUSAL = REAL[:, None, None] & torch.ones(2, 22, dtype=torch.bool).tril(20)


def biases(visible, hiding=-torch.inf):
    return torch.where(visible, 0, hiding)


def hide(mask, *index):
    mask = mask.clone()
    mask[index] = False
    return mask


def stepping(**options):
    return torch.no_grad()(lambda model: go_on(model, fill(model), **options))


@pytest.fixture
def model(device):
    return build().to(device.device)


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": REAL.float()},
        {"attention_mask": CAUSAL},
        {"attention_mask": CAUSAL[1:]},
        {"attention_mask": biases(CAUSAL).repeat(1, 4, 1, 1)},
        {"attention_mask": biases(CAUSAL, -1e9)},
        {"is_causal": False},
        {"is_causal": False, "attention_mask": REAL},
        {"position_ids": torch.tensor([[30, 0], [7, 7]])},
    ],
    ids=["floats", "4d", "4d_shared", "biases", "finite_biases", "acausal", "acausal_padded", "positions"],
)
def test_arguments_that_decode_can_follow_are_honoured(device, model, options):
    run = stepping(**device.put(options))
    assert relative_error(run(model), stepping()(model)) > 0.02
    assert against_stock(model, run) < BOUNDS["fp16"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_config_may_turn_causality_off(device, attention):
    model = build(attn_implementation=attention, is_causal=False).to(device.device)
    assert against_stock(model, stepping(count=4)) < BOUNDS["fp16"]


PATTERNS = {
    "hole": hide(REAL, 0, 4),
    "right_padding": REAL.flip(1),
    "short": REAL[:, :20],
    "tree": hide(CAUSAL, 0, 0, 1, 20),
    "tree_of_biases": biases(hide(CAUSAL, 0, 0, 1, 20)),
    "window": CAUSAL & torch.ones(2, 22, dtype=torch.bool).triu(12),
    "acausal": REAL[:, None, None],
    "shared": hide(CAUSAL, 1, 0, 0, 12)[1:],
}
MASKS = {
    "one_head": hide(CAUSAL.repeat(1, 4, 1, 1), 0, 3, slice(None), 0),
    "bias": biases(CAUSAL, -2.0),
    "integers": CAUSAL.long(),
}


@pytest.mark.parametrize("mask", PATTERNS)
def test_any_pattern_of_shown_tokens_is_honoured(device, model, mask):
    run = stepping(attention_mask=device.put(PATTERNS[mask]))
    assert relative_error(run(model), stepping(attention_mask=device.put(REAL))(model)) > 0.02
    assert against_stock(model, run) < BOUNDS["fp16"]


@pytest.mark.parametrize("mask", MASKS)
@torch.no_grad()
def test_other_masks_are_refused(device, model, mask):
    assert_refused(model, fill(enable(model)), "attention_mask", attention_mask=device.put(MASKS[mask]))


@torch.no_grad()
def test_booleans_that_eager_attention_would_add_to_its_scores_are_refused(device):
    model = enable(build(attn_implementation="eager").to(device.device))
    assert_refused(model, fill(model), "attention_mask", attention_mask=device.put(CAUSAL))


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_a_mask_that_a_hook_gives_one_layer_counts(device, model, in_place):
    def run(model, mask=CAUSAL):
        def hook(_, args, kwargs):
            new = device.put(mask)
            return args, kwargs | {"attention_mask": kwargs["attention_mask"].copy_(new) if in_place else new}

        cache = fill(model)
        last_attention(model).register_forward_pre_hook(hook, with_kwargs=True)
        return go_on(model, cache, attention_mask=device.put(CAUSAL[[0, 0]]))

    assert against_stock(model, run) < BOUNDS["fp16"]
    assert against_stock(model, lambda each: run(each, PATTERNS["tree"])) < BOUNDS["fp16"]


@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("visible", [CAUSAL, hide(CAUSAL, 0, 0, slice(None), 4)], ids=["padding", "hole"])
@torch.no_grad()
def test_the_masks_of_flash_and_flex_attention_are_read(device, model, attention, visible):
    """Neither function runs in a decode step, so neither has to be able to."""

    def mask_of(visible):
        visible = device.put(visible)
        if attention != "flex_attention":
            return visible[:, 0, -1]
        return create_block_mask(lambda b, h, q, k: visible[b, 0, q, k], 2, 1, 2, 22, device.device)

    want, cache = stepping(attention_mask=device.put(visible))(model), fill(enable(model, "fp16"))
    model.config._attn_implementation = attention
    assert relative_error(go_on(model, cache, attention_mask=mask_of(visible)), want) < BOUNDS["fp16"]


@torch.no_grad()
def test_positions_that_flash_attention_would_take_for_packing_are_refused(device, model):
    ids, positions = ids_for(model)[:1], device.put(torch.tensor([[44, 0]]))
    cache = enable(model)(ids).past_key_values
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="position_ids"):
        model(ids[:, :2], position_ids=positions, past_key_values=cache)


@pytest.mark.parametrize("name", ["position_bias", "softcap", "sliding_window", "s_aux", "cu_seq_lens_q"])
@torch.no_grad()
def test_options_of_the_attention_function_are_refused(model, name):
    assert_refused(model, fill(enable(model)), name, **{name: torch.ones(1)})


@torch.no_grad()
def test_dropout_is_refused_in_train_mode_alone(device):
    model = build(attention_dropout=0.5).to(device.device)
    assert against_stock(model, stepping()) < BOUNDS["fp16"]
    assert_refused(model.train(), fill(enable(model)), "attention_dropout")


@torch.no_grad()
def test_attention_weights_come_from_prompts_and_are_refused_in_steps(device):
    def run(model):
        return model(ids_for(model)[:, 20:], past_key_values=fill(model)).attentions[-1]

    model = build(attn_implementation="eager", output_attentions=True).to(device.device)
    assert against_stock(model, run) < BOUNDS["fp16"]
    assert_refused(model, fill(enable(model)), "output_attentions")


@pytest.mark.parametrize("name", ["v2", "v3_yarn"])
@pytest.mark.parametrize("format", ["fp16", "fp8"])
def test_autocast_costs_its_rounding_alone(device, name, format):
    model, run = build(name).to(device.device), stepping()
    want, run = run(model), torch.autocast(device.device.type, torch.bfloat16)(run)
    stock = relative_error(run(model), want)
    assert relative_error(run(enable(model, format, rotate=True)), want) < 1.5 * stock + BOUNDS[format]


def test_a_float64_model_is_served(model):
    assert against_stock(model.double(), stepping()) < BOUNDS["fp16"]


def gradient_of(loss, model):
    return torch.autograd.grad(
        loss.square().sum(), model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
    )[0]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_with_no_past_has_the_stock_gradient(device, model, checkpointing):
    def run(model):
        if checkpointing:  # which turns the cache off, and so makes these positions two packed sequences
            model.gradient_checkpointing_enable({"use_reentrant": False})
        positions = device.put(torch.arange(44)[None] % 22)
        return gradient_of(model.train()(ids_for(model), position_ids=positions).logits, model)

    assert against_stock(model, run, "fp8") < 1e-5


def test_a_prompt_after_a_constant_past_has_the_stock_gradient(model):
    def run(model):
        return gradient_of(go_on(model, torch.no_grad()(fill)(model), 20), model)

    assert against_stock(model, run) < 1e-2


@pytest.mark.parametrize("count", [2, 20])
def test_a_gradient_through_the_cache_is_refused_and_the_forward_pass_is_not(model, count):
    want = go_on(model, fill(model), count)
    logits = go_on(enable(model, "fp16"), fill(model), count)
    assert relative_error(logits.detach(), want.detach()) < BOUNDS["fp16"]
    with pytest.raises(ValueError, match="gradient"):
        logits.sum().backward()


@pytest.mark.parametrize("count", [2, 20])
def test_a_gradient_that_only_the_past_needs_is_refused_too(model, count):
    """As in prompt tuning, where the weights are frozen."""
    enable(model).requires_grad_(False)
    prompt = model.get_input_embeddings()(ids_for(model)[:, :20]).requires_grad_()
    first = model(inputs_embeds=prompt)
    with torch.no_grad():
        assert all(layer.keys.shape[2] == 20 for layer in first.past_key_values.layers)
    loss = first.logits.sum() + go_on(model, first.past_key_values, count).sum()
    with pytest.raises(ValueError, match="gradient"):
        torch.autograd.grad(loss, prompt)


def test_forward_mode_gradients_are_refused(model):
    cache = fill(enable(model))
    with forward_ad.dual_level():
        assert_refused(model, cache, "gradient")
