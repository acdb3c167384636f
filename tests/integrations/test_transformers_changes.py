"""A model that is changed gives the stock logits, or an error that names the change."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize, prune
from transformers_support import (
    BOUNDS,
    against_stock,
    assert_refused,
    build,
    count_decodes,
    disable,
    enable,
    fill,
    go_on,
    ids_for,
    last_attention,
    lengths,
    transformers,
)

from mixed_mla.testing import relative_error


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device):
    return build().to(device.device)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class Adapted(nn.Module):
    """Like PEFT's adapters, it shows the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, None

    def forward(self, x):
        return 2 * self.base(x)


class Marked(torch.Tensor):
    """As quantized and sharded weights are."""


def doubled(method):
    return functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs) * 2)


def subclass(module, name):
    kind = type(module)
    module.__class__ = type("Changed", (kind,), {name: doubled(getattr(kind, name))})


def set_weight(linear, weight):
    linear.weight = nn.Parameter(weight, requires_grad=False)


def like(weight, *shape):
    return torch.randn(shape or weight.shape, generator=torch.Generator().manual_seed(5)).to(weight) / 10


def accelerate_hook(module, name="AlignDevicesHook", **options):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(module, getattr(hooks, name)(**options))


def spread(attention):
    """As a `device_map` over several GPUs does."""
    for module in attention, attention.kv_b_proj:
        accelerate_hook(module, execution_device=attention.o_proj.weight.device)


REFUSED = {
    "adapter": lambda x: setattr(x, "kv_b_proj", Adapted(x.kv_b_proj)),
    "hook": lambda x: x.kv_b_proj.register_forward_hook(lambda _, args, out: 2 * out),
    "pre_hook": lambda x: x.kv_b_proj.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "pruning": lambda x: prune.random_unstructured(x.kv_b_proj, "weight", 0.5),
    "forward": lambda x: setattr(x.kv_b_proj, "forward", doubled(x.kv_b_proj.forward)),
    "subclass": lambda x: subclass(x.kv_b_proj, "forward"),
    "fp8_weight": lambda x: x.kv_b_proj.to(torch.float8_e4m3fn),
    "integer_weight": lambda x: set_weight(x.kv_b_proj, x.kv_b_proj.weight.int()),
    "weight_class": lambda x: set_weight(x.kv_b_proj, x.kv_b_proj.weight.as_subclass(Marked)),
    "offload": lambda x: accelerate_hook(x.kv_b_proj, execution_device="cpu", offload=True),
    "accelerate_hook": lambda x: accelerate_hook(x.kv_b_proj, "ModelHook"),
    "expand_kv": lambda x: setattr(x, "expand_kv", doubled(x.expand_kv)),
    "expand_kv_of_subclass": lambda x: subclass(x, "expand_kv"),
    "forward_of_subclass": lambda x: subclass(x, "forward"),
}
HONOURED = {
    "weight_in_place": lambda x: x.kv_b_proj.weight.mul_(2),
    "strided_weight": lambda x: set_weight(x.kv_b_proj, like(x.kv_b_proj.weight).T.contiguous().T),
    "bias": lambda x: setattr(x.kv_b_proj, "bias", nn.Parameter(10 * like(x.o_proj.weight, 4 * 40))),
    "parametrization": lambda x: parametrize.register_parametrization(x.kv_b_proj, "weight", Doubling()),
    "other_projection": lambda x: setattr(x, "kv_a_proj_with_mqa", Adapted(x.kv_a_proj_with_mqa)),
    "hook_on_attention": lambda x: x.register_forward_hook(lambda _, args, out: (2 * out[0], None)),
    "scaling": lambda x: setattr(x, "scaling", 0.01),
    "plain_subclass": lambda x: setattr(x, "__class__", type("Same", (type(x),), {})),
    "device_map": spread,
}


@pytest.mark.parametrize("change", REFUSED)
def test_what_decode_would_pass_by_is_refused(model, change):
    cache = fill(enable(model))
    REFUSED[change](last_attention(model))
    assert_refused(model, cache, "kv_b_proj")
    disable(model)
    with pytest.raises(ValueError, match="kv_b_proj"):
        enable(model)


@pytest.mark.parametrize("change", HONOURED)
def test_what_decode_can_follow_is_honoured(model, monkeypatch, change):
    def run(model):
        cache = fill(model)
        HONOURED[change](last_attention(model))
        return go_on(model, cache)

    decodes = count_decodes(monkeypatch)
    assert against_stock(model, run) < BOUNDS["fp16"]
    assert len(decodes) == 2


def test_a_model_that_was_spread_over_devices_before_enable_is_served(model):
    want = go_on(model, fill(model))
    spread(last_attention(model))
    assert relative_error(go_on(enable(model, "fp16"), fill(model)), want) < BOUNDS["fp16"]


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_a_global_hook_is_refused(model, register):
    cache = fill(enable(model))
    with register(lambda *_: None):
        assert_refused(model, cache, "global module hook.*kv_b_proj")


@pytest.mark.parametrize("name", ["linear", "forward", "expand_kv"])
def test_a_method_that_was_replaced_in_its_class_is_refused(model, monkeypatch, name):
    cache = fill(enable(model))
    kind, name = (nn.Linear, "forward") if name == "linear" else (type(last_attention(model)), name)
    monkeypatch.setattr(kind, name, doubled(getattr(kind, name)))
    assert_refused(model, cache, name)


def test_a_hook_that_comes_in_the_middle_of_a_pass_is_refused(model):
    cache = fill(enable(model))
    last_attention(model).register_forward_pre_hook(lambda x, _: REFUSED["hook"](x) and None)
    assert_refused(model, cache, "kv_b_proj")


def test_a_new_attention_module_is_served(model, monkeypatch):
    def run(model):
        model.model.layers[1].self_attn = copy.deepcopy(other)
        return go_on(model, fill(model))

    other, decodes = last_attention(build().to(model.device)), count_decodes(monkeypatch)
    assert against_stock(model, run) < BOUNDS["fp16"]
    assert len(decodes) == 2


def wrap(attention):
    inner = attention.forward
    attention.forward = lambda *args, **kwargs: (2 * inner(*args, **kwargs)[0], None)


def test_a_wrapper_of_attention_is_kept_if_it_came_after_enable_and_refused_if_before(model):
    stock = copy.deepcopy(model)
    for each in stock, enable(model):
        wrap(last_attention(each))
    want = go_on(stock, fill(stock))
    assert relative_error(go_on(enable(model, "fp16"), fill(model)), want) < BOUNDS["fp16"]
    disable(model)
    assert torch.equal(go_on(model, fill(model)), want)
    with pytest.raises(ValueError, match="forward of layer 1's self_attn"):
        enable(stock)


def test_a_forward_that_takes_the_place_of_ours_is_refused(model):
    cache, attention = fill(enable(model)), last_attention(model)
    attention.forward = functools.partial(type(attention).forward, attention)
    assert_refused(model, cache, "self_attn or its forward was replaced")


def test_a_pass_that_fails_leaves_the_cache_as_it_was(model):
    cache = fill(enable(model, "fp8"))
    want = go_on(model, copy.deepcopy(cache))
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        go_on(model, cache, 20)
    assert lengths(cache) == [20, 20]
    assert torch.equal(go_on(model, cache), want)


@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_an_attention_function_of_the_users_is_refused(model, monkeypatch, name):
    cache, functions = fill(enable(model)), transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, name, doubled(functions["sdpa"]))
    model.config._attn_implementation = name
    assert_refused(model, cache, f"attn_implementation is '{name}'")


@pytest.fixture
def with_lora():
    peft = pytest.importorskip("peft")

    def wrap(model, *targets):
        torch.manual_seed(2)
        options = {"target_modules": list(targets), "r": 4, "init_lora_weights": False}
        task = "CAUSAL_LM" if hasattr(model, "lm_head") else None
        return peft.get_peft_model(model, peft.LoraConfig(task_type=task, **options)).eval()

    return wrap


def last_logits(model):
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(input_ids=ids_for(model), **options).logits[-1]


def test_a_peft_model_is_served(model, with_lora, monkeypatch):
    model, decodes = with_lora(model, "q_b_proj", "kv_a_proj_with_mqa", "o_proj"), count_decodes(monkeypatch)
    want = last_logits(model)
    assert enable(model, "fp16") is model
    assert relative_error(last_logits(model), want) < BOUNDS["fp16"]
    disable(model.get_base_model())
    assert torch.equal(last_logits(model), want)
    assert len(decodes) == 2 * 2


def test_lora_on_kv_b_proj_is_refused_until_it_is_merged_or_disabled(model, with_lora):
    plain, adapted = last_logits(model), last_logits(with_lora(copy.deepcopy(model), "kv_b_proj"))
    assert relative_error(plain, adapted) > 0.1
    model = with_lora(enable(model, "fp16"), "kv_b_proj")
    assert_refused(model, fill(model), "kv_b_proj.*merge_adapter")
    with pytest.raises(ValueError, match=r"kv_b_proj.*merge_adapter"):
        enable(model)
    with model.disable_adapter():
        assert relative_error(last_logits(model), plain) < BOUNDS["fp16"]
    model.merge_adapter()
    assert relative_error(last_logits(model), adapted) < BOUNDS["fp16"]
    cache = fill(model)
    with model.disable_adapter():  # the stock layer would unmerge as it ran
        assert_refused(model, cache, "kv_b_proj")
