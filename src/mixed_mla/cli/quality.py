"""`mixed-mla quality`."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..data.facts import either
from ..formats import FORMATS, USUAL
from . import files, machine
from .terminal import UsageError, new_table, say, track

HELP = "measure what each cache format costs a model, against a bf16 cache"

DEFAULT_FORMATS = ("fp8", "fp8_block", "mxfp4")
SHORTEST = 64  # tokens in a window


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < SHORTEST:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected {SHORTEST} or more")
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
        default=DEFAULT_FORMATS,
        metavar="FORMAT",
        help=f"any of {either(USUAL)} (default: {' '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")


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


def _show(record: Mapping[str, Any], results: Sequence[Any]) -> None:
    table = new_table(["format", "rotated"], ["bytes", "attention error", "KL", "top-1", "perplexity"])
    for x in results:
        figures = f"{x.attention_error:.1%}", f"{x.kl:.4f}", f"{x.top1:.1%}", f"{x.perplexity:.2f}"
        table.add_row(x.format, "yes" if x.rotate else "no", f"{FORMATS[x.format].stored_bytes:,}", *figures)
    say("{model}: {tokens:,} tokens scored, in windows of {window}".format_map(record), "", style="bold")
    say(table, "")
    say(
        "bytes: of a token in a layer. attention error: relative L2 in a layer's output, on average.",
        "KL: nats a token from the bf16 cache's predictions. top-1: how often its first choice is kept.",
        style="dim",
    )
    if not record["mla"]:
        say("This is no MLA model: its keys and values were packed into 576-wide tokens.", style="yellow")


def run(arguments: argparse.Namespace) -> int:
    files.check_distinct({"--json": arguments.json, "--text": arguments.text})
    if arguments.json:
        files.check_writable("--json", arguments.json)
    text = _text(arguments.text)
    model, tokenizer = _load(arguments.model)
    from ..quality.measure import PROMPT, Form, has_latents, measure

    ids = torch.tensor(tokenizer(text, verbose=False).input_ids[: arguments.tokens], dtype=torch.int64)
    windows = [window for window in ids.split(arguments.window) if len(window) >= SHORTEST]
    if not windows:
        raise UsageError(f"--text has {len(ids)} tokens; expected {SHORTEST} or more.")
    forms = [Form("bf16")]
    for format in dict.fromkeys(arguments.formats):
        rotations = (False, True) if FORMATS[format].token_bytes < FORMATS["bf16"].token_bytes else (False,)
        forms += [Form(format, rotate) for rotate in rotations if format != "bf16"]
    try:
        results = measure(model, track(windows, lambda window: f"{len(window)} tokens"), forms)
    except ValueError as error:
        raise UsageError(f"MODEL {arguments.model} cannot be measured: {error}") from None

    record = {
        "model": arguments.model,
        "mla": has_latents(model),
        "tokens": sum(len(window) - PROMPT - 1 for window in windows),
        "window": arguments.window,
        "results": [*map(asdict, results)],
    }
    try:
        if arguments.json:
            files.write_json(arguments.json, record)
    finally:
        _show(record, results)
    return 0
