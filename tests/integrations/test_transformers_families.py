"""Each of transformers' families with latent attention gives the stock logits, or is refused by name."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers_support import (
    BOUNDS,
    EXPERTS,
    IDS,
    SIZES,
    SMALL,
    TOP_K,
    against_stock,
    build,
    config_of,
    count_decodes,
    enable,
    fill,
    go_on,
    last_attention,
    steps,
    transformers,
)

from mixed_mla.testing import relative_error

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
HYBRID |= {"linear_head_dim": 16, "linear_num_heads": 2}
# Its queries grow with the position, but only beyond the original length.
GROWING = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 8}
GROWING |= {"llama_4_scaling_beta": 0.5}
SERVED = {
    "axk1": EXPERTS,
    "bailing_hybrid": EXPERTS | HYBRID,
    "deepseek_v2": {"first_k_dense_replace": 2},
    "deepseek_v3": EXPERTS | {"first_k_dense_replace": 1},
    "glm4_moe_lite": EXPERTS,
    "kimi_linear": EXPERTS | HYBRID,
    "longcat_flash": {"num_layers": 1, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 16}
    | {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2},
    "minicpm3": {},
    "mistral4": EXPERTS | {"max_position_embeddings": 64, "rope_parameters": GROWING},
    "youtu": {},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def build_family(kind, device, **changes):
    config = config_of(kind, **SMALL | SIZES | SERVED[kind] | changes)
    family = import_module(f"transformers.models.{kind}")
    return getattr(family, type(config).__name__.replace("Config", "ForCausalLM"))(config).to(device).eval()


def test_every_family_is_listed():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert {x.parent.name for x in sources if b"self.kv_b_proj" in x.read_bytes()} <= {*SERVED, *TOP_K}


@pytest.mark.parametrize("kind", SERVED)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_family_gives_the_stock_logits(device, monkeypatch, kind, attention):
    model, decodes = (
        build_family(kind, device.device, attn_implementation=attention),
        count_decodes(monkeypatch),
    )
    assert against_stock(model, steps) < BOUNDS["fp16"]
    assert len(decodes) == 3 * (1 if "layer_types" in SERVED[kind] else 2)


@pytest.mark.parametrize("kind", ["bailing_hybrid", "kimi_linear"])
def test_a_hybrid_model_generates_with_beams(device, kind):
    def run(model):
        options = {
            "max_new_tokens": 4,
            "num_beams": 2,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        return model.generate(IDS.to(model.device), **options).logits[-1]

    assert against_stock(build_family(kind, device.device), run) < BOUNDS["fp16"]


def test_a_hybrid_pass_is_not_run_twice_when_an_fp8_scale_grows(device, monkeypatch):
    """That would move its recurrent state twice."""
    monkeypatch.setattr("mixed_mla.integrations.transformers.stock.can_run_twice", lambda _: True)

    def run(model):
        cache = fill(model)
        last_attention(model).kv_a_layernorm.weight.mul_(64)
        go_on(model, cache, 1)
        return cache.layers[0].recurrent_states[0]

    assert against_stock(build_family("kimi_linear", device.device), run, "fp8") == 0


def test_a_hybrid_cache_is_refused_after_a_failed_pass_until_it_is_reset(device):
    model = enable(build_family("kimi_linear", device.device))
    cache = fill(model)
    with pytest.raises(ValueError, match="softcap"):
        go_on(model, cache, softcap=1.0)
    with pytest.raises(ValueError, match="recurrent layers"):
        go_on(model, cache)
    cache.reset()
    assert torch.equal(go_on(model, cache, 20), model(IDS.to(model.device)[:, :20]).logits)


def test_deepseek_v4_is_refused_by_name():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config_of("deepseek_v4"))
    with pytest.raises(TypeError, match="'deepseek_v4' has no kv_b_proj"):
        enable(model)


def in_the_family(model, monkeypatch, owner, name, source):
    """Replaces a function as a new release of transformers would."""
    family = import_module(type(last_attention(model)).__module__)
    owner = owner or family
    monkeypatch.setattr(family, "earlier", getattr(owner, name), raising=False)
    monkeypatch.setattr(owner, name, eval(source, vars(family)))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("expand_kv", "lambda self, latent, rotary: earlier(self, latent, 1.01 * rotary)"),
        (
            "eager_attention_forward",
            "lambda module, q, *more, **named: earlier(module, q.tanh(), *more, **named)",
        ),
    ],
)
def test_a_family_that_attends_otherwise_is_refused_by_enable(monkeypatch, name, source):
    model = build()
    in_the_family(
        model, monkeypatch, type(last_attention(model)) if name == "expand_kv" else None, name, source
    )
    with pytest.raises(ValueError, match="'deepseek_v3', does not attend as decode would"):
        enable(model)


@pytest.mark.parametrize(("block", "scales"), [((128, 128), "float"), ((128, 128), "ue8m0"), (None, "float")])
def test_fp8_weights_are_absorbed_with_their_scales(device, block, scales):
    """160 rows end in a part of a block. The prompt has them widened, since FP8Linear runs only on a GPU."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model, packed = build().to(device.device), FP8Linear(512, 160, block, scale_fmt=scales)
    factors = 2.0 ** torch.randint(-6, -2, packed.weight_scale_inv.shape)
    packed.weight.copy_(torch.randn(160, 512))
    packed.weight_scale_inv.copy_(factors)
    each = factors[torch.arange(160)[:, None] // 128, torch.arange(512) // 128] if block else factors
    last_attention(model).kv_b_proj.weight.copy_(packed.weight.float() * each)
    want, cache = go_on(model, fill(model)), fill(enable(model, "fp16"))
    last_attention(model).kv_b_proj = packed.to(device.device)
    assert relative_error(go_on(enable(model, "fp16"), cache), want) < BOUNDS["fp16"]
