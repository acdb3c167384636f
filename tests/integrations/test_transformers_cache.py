"""Our layers in a `DynamicCache` do what the stock ones do."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import every_format
from transformers_support import (
    BOUNDS,
    against_stock,
    assert_refused,
    build,
    enable,
    fill,
    go_on,
    ids_for,
    lengths,
    transformers,
)

import mixed_mla as mla
from mixed_mla.testing import relative_error


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device, request):
    """A narrow one, but for int6, which holds none."""
    is_int6 = "format" in request.fixturenames and request.getfixturevalue("format") == "int6"
    return build("v3_yarn" if is_int6 else "v3_narrow").to(device.device)


@pytest.mark.parametrize("format, rotate", [("fp16", True), ("fp8", False)])
def test_keys_and_values_are_the_stock_ones(model, format, rotate):
    want, got = fill(model), fill(enable(model, format, rotate=rotate))
    assert (len(got), got.is_initialized, got.layers[0].device) == (2, True, want.layers[0].device)
    for ours, stock in zip(got, want, strict=True):
        for one, other in zip(ours[:2], stock[:2], strict=True):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            assert relative_error(one, other) < BOUNDS[format] / 2


@pytest.mark.parametrize(
    ("format", "rotate", "widths", "stored", "size"),
    [
        ("fp16", True, (256, 32), (256, 32), 576),
        ("fp16", False, (96, 16), (128, 32), 320),
        ("fp8", True, (128, 64), (128, 64), 192),
        ("fp8_block", False, (256, 32), (512, 32), 592),
        ("int6", True, (512, 64), (512, 64), 448),
        ("mxfp4", True, (256, 32), (256, 32), 144),
    ],
)
def test_a_token_is_stored_at_the_least_widths_that_the_format_holds(
    device, format, rotate, widths, stored, size
):
    def run(model):
        caches.append(fill(model))
        return go_on(model, caches[-1])

    model, caches = build(kv_lora_rank=widths[0], qk_rope_head_dim=widths[1]).to(device.device), []
    assert against_stock(model, run, format, rotate=rotate) < BOUNDS[format]
    kv = caches[-1].layers[0].kv
    assert (kv.latent, kv.data[0, 0].nbytes) == (stored[0], size)
    assert mla.dequantize(kv).shape[-1] == sum(stored)


@every_format
def test_the_formats_of_under_8_bits_are_rotated_by_default(model, format):
    assert fill(enable(model, format)).layers[0].rotate == (format in ("int6", "mxfp4", "mxfp4_16"))


@pytest.mark.parametrize("widths", [(256, 64), (512, 32)], ids=str)
def test_int6_refuses_a_model_of_other_widths(widths):
    model = build(kv_lora_rank=widths[0], qk_rope_head_dim=widths[1])
    with pytest.raises(
        ValueError, match=r"'int6' holds .*512 \+ 64, and the model has {} \+ {}".format(*widths)
    ):
        enable(model, "int6")
    assert type(fill(model).layers[0]) is transformers.DynamicLayer


def evict(layer):
    layer.keys = layer.keys[:, :, 5:]
    layer.values = layer.values[:, :, 5:]


def forget(layer):
    layer.keys = layer.values = None


@pytest.mark.parametrize("edit", [evict, forget, lambda layer: layer.keys[:, :, 3:9].zero_()])
def test_an_edit_of_keys_or_values_counts(model, edit):
    def run(model):
        cache = fill(model)
        for layer in cache.layers:
            edit(layer)
            layer.is_initialized = layer.keys is not None
        return go_on(model, cache)

    assert against_stock(model, run) < BOUNDS["fp16"]


def test_keys_and_values_that_do_not_match_are_refused(model):
    cache = fill(enable(model))
    cache.layers[1].values = cache.layers[1].values[:, :, 5:]
    assert_refused(model, cache, "keys and values")


def saved(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def by_layers(cache):
    return transformers.Cache(layers=[copy.copy(layer) for layer in cache.layers])


def looked_at(cache):
    assert all(keys.isfinite().all() for keys, *_ in cache)
    return copy.deepcopy(cache)


def offloaded(cache):
    cache = copy.deepcopy(cache)
    for layer in cache.layers:
        layer.offload()
        assert layer.kv.data.is_cpu
        layer.prefetch()
    return cache


@every_format
def test_a_copy_gives_the_same_bits_and_shares_nothing(model, format):
    cache = fill(enable(model, format))
    makers = copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved, by_layers, looked_at, offloaded
    copies = [make(cache) for make in makers]
    cache.crop(-5)
    model(ids_for(model)[:, -5:], past_key_values=cache)
    want = go_on(model, fill(model))
    assert all(torch.equal(go_on(model, each), want) for each in copies)


def test_the_layers_that_the_first_release_saved_open():
    saved = torch.load(Path(__file__).with_name("layers_version_1.pt"), weights_only=False)
    for format, bound in ("bf16", 4e-3), ("fp8", 0.04), ("fp8_block", 0.04), ("mxfp4", 0.15):
        layer = saved["layers"][format]
        assert (layer.format.name, layer.get_seq_length()) == (format, 1)
        assert relative_error(layer.keys[..., :32], saved["keys"]) < bound


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_narrow_layers_that_were_saved_padded_to_576_go_on(device, format):
    saved = torch.load(Path(__file__).with_name("layers_padded.pt"), device.device, weights_only=False)
    layer, (keys, values) = saved["layers"][format], saved["parts"]
    layer.update(*(x[:, :, :1].repeat(1, 1, 17, 1) for x in (keys, values)))
    for got, want in (layer.keys, keys), (layer.values, values):
        assert relative_error(got, want[:, :, [0, 1] + [0] * 17]) < {"fp8": 0.04, "mxfp4": 0.15}[format]


def test_a_layer_that_was_saved_with_one_fp8_scale_opens(model):
    want, stock = go_on(model, fill(model)), fill(model)
    cache = fill(enable(model, "fp8"))
    for layer, (keys, values, _) in zip(cache.layers, stock, strict=True):
        parts = [
            torch.nn.functional.pad(x[:, 0], (0, n - x.shape[-1])) for x, n in ((keys, 512), (values, 64))
        ]
        state = {"format": layer.format, "rotate": False, "length": 20, "is_initialized": True}
        vars(layer).clear()
        layer.__setstate__(
            state | {"keys": None, "values": None, "kv": mla.quantize(tuple(parts), "fp8", scale=0.37)}
        )
    assert relative_error(go_on(model, cache), want) < BOUNDS["fp8"]


@pytest.mark.parametrize("format", ["fp16", "fp8"])
def test_a_cache_from_inference_mode_goes_on_outside_it(model, format):
    assert against_stock(model, lambda x: go_on(x, torch.inference_mode()(fill)(x)), format) < BOUNDS[format]


@pytest.mark.parametrize("format, rotate", [("bf16", False), ("fp8", True)])
def test_a_cache_of_another_format_is_refused_until_it_is_reset(model, format, rotate):
    cache = fill(enable(model, "fp8"))
    assert_refused(enable(model, format, rotate=rotate), cache, "filled under format='fp8', rotate=False")
    cache.reset()
    assert torch.equal(go_on(model, fill(model, past_key_values=cache)), go_on(model, fill(model)))


def test_a_cache_that_the_stock_model_filled_is_refused(model):
    cache = fill(model)
    assert_refused(enable(model), cache, "filled after enable")


def test_a_cache_with_an_update_of_its_own_is_refused(model):
    class Halving(transformers.DynamicCache):
        def update(self, keys, *args, **kwargs):
            return super().update(keys / 2, *args, **kwargs)

    assert_refused(enable(model), Halving(), "Halving without the update")
    cache = transformers.DynamicCache(config=model.config)
    cache.layers[1].update = lambda keys, values, **_: (keys, values)
    assert_refused(model, cache, "layers of another kind")


def test_update_refuses_what_is_no_prompt_of_this_batch(model):
    cache = fill(enable(model))
    keys, values = cache.layers[0].keys, cache.layers[0].values
    for parts, message in [
        ((keys[:, :, :1], values[:, :, :1]), "decode step"),
        ((keys[:1], values[:1]), "holds 2 sequences"),
        ((keys[..., :8], values), "widths"),
        ((keys.repeat(1, 2, 1, 1), values.repeat(1, 2, 1, 1)), "keys and values"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.update(*parts, 0)
    assert lengths(cache) == [20, 20]
