"""Values that are not finite, or far from the others in size."""

import copy

import pytest
import torch
from support import every_format
from transformers_support import (
    BOUNDS,
    against_stock,
    assert_refused,
    build,
    count_decodes,
    enable,
    fill,
    go_on,
    ids_for,
    last_attention,
)

from mixed_mla.testing import relative_error

every_fp8 = pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device):
    return build().to(device.device)


def latents_times(model, factor, index=...):
    """While in force, multiplies these entries of the last layer's `[batch, tokens, 512]` latents."""

    def hook(module, args, out):
        out[index] *= factor

    return last_attention(model).kv_a_layernorm.register_forward_hook(hook)


@every_format
@pytest.mark.parametrize("in_prompt", [True, False])
def test_one_bad_value_spoils_its_own_request_and_no_other(model, format, in_prompt):
    want = go_on(enable(model, format), fill(model))
    for bad in torch.inf, torch.nan:
        with latents_times(model, bad if in_prompt else 1, (0, 0, 7)):
            cache = fill(model)
        with latents_times(model, 1 if in_prompt else bad, (0, 0, 7)):
            logits = go_on(model, cache)
        assert logits[0].isnan().all()
        assert torch.equal(logits[1], want[1])


@every_fp8
@pytest.mark.parametrize("factor", [1e-30, 1e6, 1e30])
def test_the_size_of_one_request_is_nothing_to_the_others(model, format, factor):
    want = go_on(enable(model, format), fill(model))
    with latents_times(model, factor, 0):
        assert torch.equal(go_on(model, fill(model))[1], want[1])


@every_fp8
@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_latents_of_any_size_keep_their_precision(model, format, factor):
    last_attention(model).kv_a_layernorm.weight.mul_(factor)
    last_attention(model).kv_b_proj.weight.div_(factor)
    assert against_stock(model, lambda x: go_on(x, fill(x)), format) < BOUNDS[format]


@every_fp8
@pytest.mark.parametrize("factor", [0, 1e-4, 0.1])
@pytest.mark.parametrize("count", [2, 20])
def test_the_scale_grows_after_a_faint_first_chunk(model, format, factor, count):
    def run(model):
        with latents_times(model, factor, 0):
            cache = fill(model)
        return torch.cat([go_on(model, cache, count), go_on(model, cache)], 1)[0]

    assert against_stock(model, run, format) < BOUNDS[format]


def test_growth_keeps_the_tokens_that_were_cached_and_moves_with_its_sequence(device, model):
    cache = fill(enable(model, "fp8"))
    before = cache.layers[1].keys
    with latents_times(model, 50, 0):
        go_on(model, cache)
    cache.reorder_cache(device.put(torch.tensor([1, 0])))
    after = cache.layers[1].keys[[1, 0]]
    assert torch.equal(after[1, :, :20], before[1])
    assert relative_error(after[0, :, :20], before[0]) < 5e-3  # the least values become subnormal
    assert after[0, :, 20:].std().item() == pytest.approx(50, rel=0.05)


def test_a_step_is_repeated_only_if_it_outgrows_its_scale_and_no_hook_would_see_that(model, monkeypatch):
    ours = enable(copy.deepcopy(model), "fp8")
    with latents_times(model, 1e-4), latents_times(ours, 1e-4):
        want, cache = fill(model), fill(ours)
    want, decodes = go_on(model, want), count_decodes(monkeypatch)
    with latents_times(ours, 1):
        watched = go_on(ours, copy.deepcopy(cache))
    assert len(decodes) == 2
    assert torch.equal(go_on(ours, cache), watched)
    assert len(decodes) == 2 + 4
    assert relative_error(watched, want) < BOUNDS["fp8"]
    go_on(ours, cache)
    assert len(decodes) == 2 + 4 + 2


def test_an_fp8_step_waits_for_the_device_once(model, monkeypatch):
    cache, waits, to_bool = fill(enable(model, "fp8")), [], torch.Tensor.__bool__
    monkeypatch.setattr(
        "mixed_mla.api.decode", lambda q, *_, **__: q[..., :512]
    )  # the CPU's own reads values
    monkeypatch.setattr("mixed_mla.api.append", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda x: waits.append(x) or to_bool(x))
    go_on(model, cache, 1)
    assert len(waits) == 1


@pytest.mark.parametrize("format", ["fp8", "fp16"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_has_no_say_in_the_range_and_cannot_be_unmasked(device, format, attention):
    def run(model):
        with latents_times(model, 1e7, (0, slice(5))):
            caches.append(fill(model, attention_mask=mask[:, :20]))
        steps = [go_on(model, caches[-1], n, attention_mask=mask[:, :end]) for n, end in ((2, 22), (18, 40))]
        return torch.cat(steps, 1)

    model, caches = build(attn_implementation=attention).to(device.device), []
    mask = device.put(torch.arange(44) >= torch.tensor([[5], [0]]))
    assert against_stock(model, run, format) < BOUNDS[format]
    assert_refused(enable(model, format), caches[-1], "attention_mask" if format == "fp8" else "range")


@pytest.mark.parametrize("count", [2, 20])
def test_a_latent_beyond_fp16_is_refused_when_it_would_be_read(model, count):
    with latents_times(model, 1e6, (0, 1)):
        want = model(ids_for(model)[:, :20]).logits
        first = enable(model, "fp16")(ids_for(model)[:, :20])
    assert torch.equal(first.logits, want)
    assert_refused(model, first.past_key_values, "latent is beyond the range of format 'fp16'", count=count)


@pytest.mark.parametrize("name, part", [("kv_a_layernorm", "latent"), ("q_b_proj", "query")])
def test_a_step_beyond_fp16_is_refused_and_leaves_no_trace(model, name, part):
    cache, weight = fill(enable(model, "fp16")), getattr(last_attention(model), name).weight
    want = go_on(model, copy.deepcopy(cache))
    weight.mul_(2**20)
    assert_refused(model, cache, f"{part} is beyond the range of format 'fp16'")
    weight.div_(2**20)
    assert torch.equal(go_on(model, cache), want)
