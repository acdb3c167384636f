"""What a format does to a model's predictions, against the same model over a bf16 cache."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..integrations import transformers as integration
from ..integrations.transformers import stock
from ..integrations.transformers.cache import MAX_QUERIES
from . import factored

PROMPT = 32  # tokens at the start of a window that take the model's own attention, and are not scored


class Form(NamedTuple):
    format: str
    rotate: bool = False


@dataclass
class Quality:
    format: str
    rotate: bool
    attention_error: float  # relative L2 in the attention modules' outputs; the mean over layers and windows
    kl: float  # nats a token
    top1: float  # the share of tokens with the same first choice
    perplexity: float


def has_latents(model: Any) -> bool:
    return bool(stock.bodies(model))


@torch.no_grad()
def _predict(model: Any, form: Form, window: Tensor) -> tuple[Tensor, Tensor]:
    """After the prompt: log-probabilities, and attention outputs `[layers, tokens, width]`."""
    if has_latents(model):
        integration.enable(model, form.format, rotate=form.rotate)
    else:
        factored.enable(model, *form)
    name = stock.cache_name(stock.parameters_of(type(model.base_model)))
    cached, logits = {name: DynamicCache(config=model.config), "use_cache": True}, []
    model(window[None, :PROMPT], **cached)
    outputs: dict[Any, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks:
        for module in stock.attentions(model) or [layer.self_attn for layer in model.base_model.layers]:
            hook = module.register_forward_hook(lambda x, _, out: outputs[x].append(out[0][0].float().cpu()))
            hooks.callback(hook.remove)
        for chunk in window[PROMPT:].split(MAX_QUERIES):
            logits.append(model(chunk[None], **cached).logits[0].float().cpu())
    return torch.cat(logits).log_softmax(-1), torch.stack([torch.cat(own) for own in outputs.values()])


def measure(model: Any, windows: Iterable[Tensor], forms: Sequence[Form]) -> list[Quality]:
    """Each window of token ids is fed in steps that go through `decode`. Its last token is only predicted."""
    figures, sizes = [], []
    for window in windows:
        fed, targets = window[:-1].to(model.device), window[PROMPT + 1 :, None]
        baseline = want, want_outputs = _predict(model, Form("bf16"), fed)
        rows = []
        for form in forms:
            got, outputs = baseline if form == Form("bf16") else _predict(model, form, fed)
            errors = (outputs - want_outputs).norm(dim=(1, 2)) / want_outputs.norm(dim=(1, 2))
            kl, same = (want.exp() * (want - got)).sum(-1), got.argmax(-1) == want.argmax(-1)
            rows.append([x.double().mean().item() for x in (errors, kl, same, -got.gather(1, targets))])
        figures.append(rows)
        sizes.append(len(targets))
    means = torch.tensordot(torch.tensor(sizes) / sum(sizes), torch.tensor(figures), 1).tolist()
    return [
        Quality(*form, error, kl, top1, math.exp(loss))
        for form, (error, kl, top1, loss) in zip(forms, means, strict=True)
    ]
