"""`enable(window=)`: which tokens a query reads in 16 bits, and that all else works as without it."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
from support import assert_close
from transformers_support import (
    BOUNDS,
    IDS,
    against_stock,
    assert_refused,
    build,
    count_decodes,
    enable,
    fill,
    go_on,
    ids_for,
    last_attention,
    steps,
)

from mixed_mla.integrations.transformers import body
from mixed_mla.integrations.transformers.cache import LatentLayer
from mixed_mla.integrations.transformers.step import Step
from mixed_mla.testing import relative_error

SMALL_FORMATS = "fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "int6", "mxfp4"
FIRST, SPARE, SCALE = 4, 32, 0.1  # the first two as the manual has them


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device):
    return build("v3_narrow").to(device.device)


class Twins:
    """A layer with a window, and its answers in float64 from the given tokens and a layer without one."""

    def __init__(self, format, window, padding, device):
        self.layers = LatentLayer(format, False, window), LatentLayer(format, False)
        self.window, self.padding, self.device = window, torch.tensor(padding), device
        self.tokens = torch.zeros(len(padding), 0, 160, dtype=torch.bfloat16)

    def visible(self, count, causal=True):
        """`[batch, count, length]`, for the last `count` tokens."""
        places = torch.arange(self.tokens.shape[1])
        before = places <= places[-count:, None] if causal else torch.ones(count, 1, dtype=torch.bool)
        return (places >= self.padding[:, None, None]) & before

    def step(self, visible, causal=True):
        step = Step()
        step.use_mask(visible[:, None].to(self.device), "sdpa", causal, *visible.shape).read()
        return step

    def append(self, count):
        new = torch.randn(len(self.tokens), count, 160).bfloat16()
        self.tokens = torch.cat([self.tokens, new], 1)
        for layer in self.layers:
            layer.append(*new.to(self.device).split(128, 2), self.step(self.visible(count)))

    def encoded(self):
        return torch.cat(self.layers[1].read(), 2).cpu()

    def is_first(self):
        after = torch.arange(self.tokens.shape[1]) - self.padding[:, None]
        return (after >= 0) & (after < FIRST)

    def crop(self, count):
        """A copy that is further back than the spare ones reach is made anew from the encoded token."""
        gone = torch.arange(self.tokens.shape[1]) < self.tokens.shape[1] - self.window - SPARE
        self.tokens = self.encoded().where((gone & ~self.is_first())[..., None], self.tokens)[:, :-count]
        for layer in self.layers:
            layer.crop(-count)

    def reorder(self, order):
        self.tokens, self.padding = self.tokens[order], self.padding[order]
        for layer in self.layers:
            layer.reorder_cache(torch.tensor(order))

    def check(self, visible, causal=True, as_picks=False, sinks=None, firsts=True):
        (batch, count, length), places = visible.shape, torch.arange(visible.shape[2])
        q = torch.randn(batch, count, 2, 160).bfloat16()
        exact = (self.is_first()[:, None] & firsts) | (places > places[-count:, None] - self.window)
        keys = self.tokens[:, None].where(exact[..., None], self.encoded()[:, None]).double()
        scores = (SCALE * q.double() @ keys.mT).masked_fill(~visible[:, :, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None])
        want = (scores - total).exp().nan_to_num() @ keys[..., :128]

        picks = torch.cat([places.where(visible, -1).flip(2), places.where(visible, length + 3)], 2)
        step, picks = (Step(), picks) if as_picks else (self.step(visible, causal), None)
        sinks = None if sinks is None else sinks.to(self.device)
        got = self.layers[0].attend(*q.to(self.device).split(128, 3), SCALE, step, picks, sinks)
        for one, other in zip(got.flatten(0, 1), want.flatten(0, 1), strict=True):
            assert_close(one, other)


@pytest.mark.parametrize(
    ("format", "window"), [("mxfp4", 1), ("mxfp4", 7), ("mxfp4", 70), *((x, 20) for x in SMALL_FORMATS)]
)
def test_each_query_reads_its_own_window_and_the_first_tokens_in_16_bits(device, format, window):
    twins, choose = Twins(format, window, [0, 3, 41], device.device), random.Random(f"{format} {window}")
    for turn in range(20):
        if turn % 5 == 2:
            twins.append(choose.choice([17, 45, 110]))
        if turn % 3 == 2:
            twins.crop(choose.randint(1, min(twins.tokens.shape[1], 80)))
        if turn % 7 == 6:
            twins.reorder([2, 0, 1])
        twins.append(count := choose.choice([1, 1, 2, 5, 16]))
        visible = twins.visible(count, causal := choose.random() < 0.7)
        twins.check(visible, causal, sinks=torch.randn(2) if turn % 2 else None)
        twins.check(visible & (torch.rand(visible.shape) < 0.7), as_picks=turn % 2 == 0)


@pytest.mark.parametrize("padding", [2, 7, 12])
def test_a_later_mask_may_move_the_start_of_a_sequence(device, padding):
    twins = Twins("mxfp4", 6, [5], device.device)
    twins.append(30)
    twins.check((torch.arange(30) >= padding)[None, None], firsts=padding >= 5)


@pytest.mark.parametrize(("length", "padding"), [(3, 0), (9, 7), (9, 20), (50, 5)])
def test_keys_and_values_have_the_16_bit_tokens(device, length, padding):
    twins = Twins("mxfp4", 6, [0, padding], device.device)
    twins.append(length)
    exact = twins.is_first() | (torch.arange(length) >= length - 6)
    got = torch.cat([twins.layers[0].keys, twins.layers[0].values], 3)[:, 0].cpu()
    assert torch.equal(got, twins.tokens.where(exact[..., None], twins.encoded()))


@pytest.mark.parametrize("format", SMALL_FORMATS)
@pytest.mark.parametrize("rotate", [False, True])
def test_a_longer_window_is_nearer_to_the_stock_logits(device, format, rotate):
    model = build("v3_yarn" if format == "int6" else "v3_narrow").to(device.device)
    whole, part, none = (
        against_stock(model, steps, format, rotate=rotate, window=x) for x in (10**6, 16, None)
    )
    assert whole < BOUNDS["bf16"] and whole < part < none < BOUNDS[format]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_of_any_dtype_takes_one_decode_in_each_layer(model, monkeypatch, dtype):
    want, stock = steps(model), steps(copy.deepcopy(model).to(dtype))
    decodes = count_decodes(monkeypatch)
    got = steps(enable(model.to(dtype), "mxfp4", window=44))
    assert relative_error(got, want) < relative_error(stock, want) + BOUNDS["bf16"]
    assert decodes == ["mxfp4"] * 2 * 3


def test_a_second_prompt_sees_the_16_bit_tokens(model):
    assert against_stock(model, lambda x: go_on(x, fill(x), 20), "mxfp4", window=16) < BOUNDS["bf16"]


def one_by_one(model, ids, padding):
    """The logits after each token but the first, of a sequence alone and without its padding."""
    cache = model(ids[None, padding : padding + 1]).past_key_values
    return torch.cat([model(x[None, None], past_key_values=cache).logits[0] for x in ids[padding + 1 : -1]])


@pytest.mark.parametrize(
    ("paddings", "options"),
    [
        ([0, 9], {}),
        ([0, 9], {"do_sample": True, "num_return_sequences": 2}),
        ([0, 9], {"num_beams": 3}),
        ([0, 9], {"prefill_chunk_size": 5}),
        ([0, 21], {"prefill_chunk_size": 20}),
        ([0], {"prompt_lookup_num_tokens": 4}),
        ([0], {"assistant_model": None}),
    ],
    ids=["greedy", "sampling", "beams", "short_chunks", "long_chunks", "lookup", "assistant"],
)
def test_each_way_of_generating_gives_the_logits_of_single_steps(device, paddings, options):
    """In a model of one layer, a cached token does not depend on the way by which it came."""
    model = enable(build("v3_narrow", num_hidden_layers=1).to(device.device), "mxfp4", window=6)
    if "assistant_model" in options:  # of other weights, so that it is wrong and its 12 drafts are cropped
        assistant = enable(build("v3_narrow", num_hidden_layers=1).to(device.device), "fp8", window=3)
        assistant.generation_config.update(num_assistant_tokens=12, assistant_confidence_threshold=0)
        options = {"assistant_model": assistant}
    ids = IDS[: len(paddings), :13].repeat(1, 2).to(device.device)
    mask = (torch.arange(26, device=device.device) >= ids.new_tensor(paddings)[:, None]).long()
    logged = {"max_new_tokens": 14, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, attention_mask=mask, **logged, **options)
    rows = result.beam_indices[-1] if "num_beams" in options else [-1] * 14
    got = torch.stack([logits[row] for logits, row in zip(result.logits, rows, strict=True)])
    # A prompt, from which the first comes, reads its own tokens as they are.
    assert relative_error(got[1:], one_by_one(model, result.sequences[-1], paddings[-1])[-13:]) < 5e-3


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_copy_and_a_failed_pass_keep_the_window(model, format):
    want = go_on(enable(model, format, window=6), fill(model))
    cache = torch.inference_mode()(fill)(model)
    copies = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), copy.copy(cache)]
    copies[2].layers = [copy.copy(layer) for layer in cache.layers]
    assert all(keys.shape[2] == 20 for keys, *_ in copies[0])
    with last_attention(model).register_forward_hook(lambda *_: 1 / 0):
        for count in 3, 44:
            with pytest.raises(ZeroDivisionError):
                model(ids_for(model)[:, :count], past_key_values=cache)
    assert all(torch.equal(go_on(model, each), want) for each in (cache, *copies))


def test_an_edit_of_the_newest_keys_counts(model):
    def run(model):
        cache = fill(model)
        for layer in cache.layers:
            layer.keys[:, :, 15:].neg_()
        return go_on(model, cache)

    assert against_stock(model, run, "mxfp4", window=22) < BOUNDS["bf16"]


def test_the_window_keeps_its_values_when_an_fp8_scale_grows(model):
    def run(model):
        cache = fill(model)
        last_attention(model).kv_a_layernorm.weight.mul_(16)
        last_attention(model).kv_b_proj.weight.div_(16)
        return go_on(model, cache)

    assert against_stock(model, run, "fp8", window=22) < BOUNDS["bf16"]


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("place", [0, 8, 19], ids=["first", "encoded", "newest"])
def test_an_infinity_spoils_its_own_request_and_no_other(model, format, place):
    def spoil(module, args, out):
        out[0, place, 7] = torch.inf

    want = go_on(enable(model, format, window=6), fill(model))
    with last_attention(model).kv_a_layernorm.register_forward_hook(spoil):
        cache = fill(model)
    logits = go_on(model, cache)
    assert logits[0].isnan().all() and torch.equal(logits[1], want[1])


def test_a_gradient_through_the_window_is_refused(model):
    with torch.enable_grad(), pytest.raises(ValueError, match="gradient"):
        go_on(enable(model, "mxfp4", window=64), fill(model)).sum().backward()


def test_a_window_that_cannot_be_kept_is_refused_by_name(model):
    for format, window, error in [
        ("bf16", 8, ValueError),
        ("fp16", 8, ValueError),
        ("fp8", 0, ValueError),
        ("fp8", 2**70, ValueError),
        ("fp8", True, TypeError),
        ("fp8", 8.0, TypeError),
    ]:
        with pytest.raises(error, match=r"^window"):
            enable(model, format, window=window)
    for before, after in (None, 8), (8, None), (8, 9):
        cache = fill(enable(model, "fp8", window=before))
        assert_refused(enable(model, "fp8", window=after), cache, f"window={before}, and .* window={after}")


def test_a_model_and_a_cache_that_were_pickled_before_there_was_a_window_go_on(model):
    want, cache = go_on(enable(model, "fp8"), fill(model)), fill(model)
    patch = model.model.forward
    patch.replacement = partial(body._forward, "fp8", False, patch.replacement.args[1])
    for layer in cache.layers:
        del layer.window, layer.copies
    assert torch.equal(go_on(*pickle.loads(pickle.dumps((model, cache)))), want)


@pytest.mark.compiles
def test_steps_with_a_window_compile_to_one_graph_for_any_length(device):
    torch.compiler.reset()
    model, graphs = enable(build(num_hidden_layers=1).to(device.device), "mxfp4", window=6), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    mask = device.put(torch.arange(44) >= torch.tensor([[0], [5]]))
    cache, twin = (fill(model, attention_mask=mask[:, :20]) for _ in range(2))
    for end in range(21, 25):
        own = mask[:, :end].clone()
        got, want = go_on(compiled, cache, 1, attention_mask=own), go_on(model, twin, 1, attention_mask=own)
        assert relative_error(got, want) < 1e-5
    assert len(graphs) == 2  # for the first length, and for any
