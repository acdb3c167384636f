"""Compares log-probabilities with those of transformers in float32, on the tokens that an engine chose."""

from pathlib import Path
from typing import Any

import torch
import transformers
from engine import Record


def load(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()  # it would list the MTP layer's weights, which it leaves out
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if not model.config.qk_rope_head_dim:  # transformers takes a width of 0 for one that was not given
        model.model.rotary_emb.inv_freq = torch.empty(0)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def errors(model: Any, record: Record) -> torch.Tensor:
    """Absolute, in nats: one for each log-probability of each step. The first step is prefill's."""
    text = torch.tensor([record["prompt"] + record["answer"][:-1]], device=model.device)
    logits = model(text, logits_to_keep=len(record["answer"]), use_cache=False).logits[0]
    steps = zip(logits.log_softmax(-1).cpu().numpy(), record["top"], strict=True)
    return torch.tensor([abs(row[token] - given) for row, top in steps for token, given in top])


def verdict(model: Any, records: list[Record]) -> dict[str, float]:
    each = [errors(model, record) for record in records]
    every = torch.cat(each)
    return {
        "mean": every.mean().item(),
        "worst_request": torch.stack([own.mean() for own in each]).max().item(),
        "count": len(every),
    }
