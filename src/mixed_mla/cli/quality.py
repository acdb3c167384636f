"""`mixed-mla quality`."""

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..data.facts import either
from ..formats import FORMATS, USUAL
from ..quality import recall
from ..quality.samples import Sample
from . import files, machine
from .terminal import UsageError, new_table, say, track

HELP = "measure what each cache format costs a model, on text and on recall, against a bf16 cache"

DEFAULT_FORMATS = ("fp8", "fp8_block", "int6", "mxfp4", "mxfp4_16")
SHORTEST = 64  # tokens in a window
COLUMNS = {
    "error": "{attention_error:.1%}",
    "KL": "{kl:.4f}",
    "top-1": "{top1:.1%}",
    "perplexity": "{perplexity:.2f}",
    "recall KL": "{recall_kl:.4f}",
    "recalled": "{recall_accuracy:.1%}",
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < SHORTEST:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected {SHORTEST} or more")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's language reference)"
    )
    parser.add_argument("--tokens", type=_count, default=2048, help="how many to read (default: 2048)")
    parser.add_argument("--window", type=_count, default=512, help="tokens in a context (default: 512)")
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=USUAL,
        metavar="FORMAT",
        help=f"any of {either(USUAL)} (default: {' '.join(DEFAULT_FORMATS)}, if they fit the model)",
    )
    parser.add_argument(
        "--newest",
        type=_positive,
        metavar="N",
        help="add a row for each format, rotated, with the newest N tokens in bf16, as enable(window=N) does",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")


def _is_small(format: str) -> bool:
    return FORMATS[format].element.bits < 16


def _text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in ("execmodel", "objects", "import", "types", "specialnames"))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--text cannot read {path}: {error}.") from None


def _load(name: str) -> tuple[Any, Any]:
    try:
        from ..quality import factored
    except ImportError:
        raise UsageError(
            "quality needs transformers. Install it: pip install 'mixed-mla[transformers]'"
        ) from None
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not hasattr(config, "kv_lora_rank") and (reason := factored.obstacle(config)):
            raise UsageError(f"MODEL {name} cannot be measured: {reason}.")
        # A CPU is quicker in float32, unless the model is too large for that to matter.
        small = machine.gpu() is None and config.hidden_size <= 1024
        placing = {
            "dtype": torch.float32 if small else "auto",
            "device_map": "auto" if machine.gpu() else None,
        }
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **placing)
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"MODEL {name} did not load: {error}") from None


def _results(model: Any, forms: Sequence[Any], *tests: Sequence[Sample]) -> list[dict[str, Any]]:
    """A row for each form, from the samples of text and those of recall."""
    from ..quality.measure import measure

    figures = [measure(model, track(test, lambda x: f"{len(x.ids)} tokens"), forms) for test in tests]
    return [
        {
            "format": form.format,
            "rotate": form.rotate,
            "newest": form.window,
            "attention_error": text.attention_error,
            "kl": text.kl,
            "top1": text.top1,
            "perplexity": math.exp(text.loss),
            "recall_kl": recalled.kl,
            "recall_accuracy": recalled.accuracy,
        }
        for form, text, recalled in zip(forms, *figures, strict=True)
    ]


def _show(record: Mapping[str, Any]) -> None:
    table = new_table(["format", "rotated"], ["newest", "bytes", *COLUMNS])
    for row in record["results"]:
        labels = row["format"], "yes" if row["rotate"] else "no", str(row["newest"] or "")
        size = FORMATS[row["format"]].stored_bytes
        table.add_row(*labels, f"{size:,}", *(cell.format_map(row) for cell in COLUMNS.values()))
    say(
        "{model}: {tokens:,} tokens scored, in windows of {window}".format_map(record),
        "recall: {recall_tokens:,} tokens that repeat those {recall_distance:,} before".format_map(record),
        "",
        style="bold",
    )
    say(table, "")
    say(
        "newest: how many of the newest tokens are read in bf16, with the first few.",
        "bytes: of a token in a layer. error: relative L2 in a layer's attention output, on average.",
        "KL: nats a token from the bf16 cache's predictions. top-1: how often its first choice is kept.",
        "recall KL: the same over the repeat of a shuffled passage. recalled: how much of that is right.",
        style="dim",
    )
    if not record["mla"]:
        say("This is no MLA model: its keys and values were packed into 576-wide tokens.", style="yellow")


def run(arguments: argparse.Namespace) -> int:
    files.check_distinct({"--json": arguments.json, "--text": arguments.text})
    if arguments.json:
        files.check_writable("--json", arguments.json)
    if arguments.newest and not any(map(_is_small, arguments.formats or DEFAULT_FORMATS)):
        raise UsageError("--newest needs a format of fewer than 16 bits among --formats.")
    text = _text(arguments.text)
    model, tokenizer = _load(arguments.model)
    from ..quality.measure import Form, fits, has_latents

    ids = torch.tensor(tokenizer(text, verbose=False).input_ids[: arguments.tokens], dtype=torch.int64)
    windows = [window for window in ids.split(arguments.window) if len(window) >= SHORTEST]
    if not windows:
        raise UsageError(f"--text has {len(ids)} tokens; expected {SHORTEST} or more.")
    if arguments.newest and arguments.newest >= (distance := recall.distance(windows)):
        raise UsageError(
            f"--newest is {arguments.newest}; expected less than {distance}, half of a context, or the "
            "recall test would find its answers among the newest tokens. Raise --window and --tokens."
        )
    forms = [Form("bf16")]
    for format in dict.fromkeys(arguments.formats or [x for x in DEFAULT_FORMATS if fits(model, x)]):
        forms += [Form(format)] * (format != "bf16")
        if _is_small(format):
            forms += [Form(format, True, newest) for newest in dict.fromkeys([None, arguments.newest])]
    texts, repeats = [*map(Sample, windows)], recall.samples(windows)
    try:
        results = _results(model, forms, texts, repeats)
    except ValueError as error:
        raise UsageError(f"MODEL {arguments.model} cannot be measured: {error}") from None

    record = {
        "model": arguments.model,
        "mla": has_latents(model),
        "tokens": sum(len(sample.targets) for sample in texts),
        "window": arguments.window,
        "recall_tokens": sum(len(sample.targets) for sample in repeats),
        "recall_distance": recall.distance(windows),
        "results": results,
    }
    try:
        if arguments.json:
            files.write_json(arguments.json, record)
    finally:
        _show(record)
    return 0
