"""`mixed-mla quality`."""

import json

import pytest
import torch
from transformers_support import SMALL, build, transformers

from mixed_mla.cli import main
from mixed_mla.quality import recall
from mixed_mla.quality.samples import PROMPT, Sample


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
    assert (report["recall_tokens"], report["recall_distance"], bf16["recall_kl"]) == (50 - 8, 50, 0)
    for figure in "kl", "attention_error", "recall_kl":
        assert 0 < fp16[figure] < fp8[figure] < mxfp4[figure]
    assert f"{mxfp4['recall_kl']:.4f}" in text


@pytest.mark.parametrize("make", [build, llama])
def test_newest_adds_a_row_for_each_small_format(quality, make):
    _, report = quality(make(), "--tokens", "64", "--formats", "fp16", "mxfp4", "--newest", "24")
    rows = [(row["format"], row["rotate"], row["newest"]) for row in report["results"]]
    assert rows[1:] == [
        ("fp16", False, None),
        ("mxfp4", False, None),
        ("mxfp4", True, None),
        ("mxfp4", True, 24),
    ]
    *_, plain, mixed = report["results"]
    assert 0 < mixed["kl"] < plain["kl"] and 0 < mixed["recall_kl"] < plain["recall_kl"]


@pytest.mark.parametrize(("latent", "left_out"), [(512, set()), (256, {"int6"})])
def test_the_default_formats_are_those_that_fit_the_model(quality, latent, left_out):
    _, report = quality(build(kv_lora_rank=latent, num_hidden_layers=1), "--tokens", "64")
    rotated = {row["format"] for row in report["results"] if row["rotate"]}
    assert rotated == {"fp8", "fp8_block", "int6", "mxfp4", "mxfp4_16"} - left_out


def test_each_answer_of_the_recall_test_lies_half_a_context_back_and_nowhere_else():
    contexts = torch.arange(270).split(101)
    samples = recall.samples(contexts)
    assert len(samples) == 2  # the short one would have a nearer answer
    for sample, again, ids in zip(samples, recall.samples(contexts), contexts, strict=False):
        passage = sample.ids[:51]
        assert torch.equal(sample.ids, again.ids) and sample.ids[0] == ids[0]
        assert torch.equal(passage.sort().values, ids[:51]) and not torch.equal(passage, ids[:51])
        assert torch.equal(sample.targets, passage[1 + recall.CUE :])


def test_accuracy_and_loss_are_those_of_the_models_own_predictions():
    from mixed_mla.quality import measure

    model = llama()
    ids = model.generate(torch.randint(1, 97, (1, 20)), max_new_tokens=11)[0]
    ids[-1] = (ids[-1] + 1) % 97
    loss = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 20:-1], ids[21:]).item()
    (figures,) = measure.measure(model, [Sample(ids, 20)], [measure.Form("fp16")])
    assert (figures.accuracy, figures.loss) == pytest.approx((0.9, loss), rel=1e-3)


def test_the_stand_in_computes_the_models_own_attention():
    from mixed_mla.quality import measure

    model, ids = llama(), torch.randint(97, (70,))
    want = model(ids[None]).logits[0, PROMPT:-1].log_softmax(-1).detach()
    torch.testing.assert_close(
        measure._predict(model, measure.Form("fp16", True), Sample(ids))[0], want, atol=5e-3, rtol=0
    )


def test_quality_refuses_a_model_that_does_not_fit_and_options_that_show_nothing(quality, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too short")
    for model, options, message in [
        (llama(head_dim=128), [], "do not fit one token"),
        (llama(), ["--text", str(tmp_path / "short.txt")], "--text has 9 tokens"),
        (build("v3_narrow"), ["--formats", "int6", "--tokens", "64"], "Format 'int6' holds"),
        (llama(), ["--newest", "0"], "expected 1 or more"),
        (llama(), ["--newest", "50", "--tokens", "100"], "--newest is 50; expected less than 50"),
        (llama(), ["--newest", "8", "--formats", "fp16"], "--newest needs a format"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            quality(model, *options)
        assert message in capsys.readouterr().err
