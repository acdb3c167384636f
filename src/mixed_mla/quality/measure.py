"""What a format does to a model's predictions, against the same model over a bf16 cache."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..formats import FORMATS
from ..integrations import transformers as integration
from ..integrations.transformers import checks, stock
from ..integrations.transformers.adoption import Form
from ..integrations.transformers.cache import MAX_QUERIES
from . import factored
from .samples import Sample


class Figures(NamedTuple):
    """Means over the scored tokens."""

    attention_error: float  # relative L2 in the attention modules' outputs, as a mean over layers too
    kl: float  # nats
    top1: float  # the share with the same first choice
    loss: float  # nats
    accuracy: float  # the share whose first choice is the token that comes


def has_latents(model: Any) -> bool:
    return bool(stock.bodies(model))


def fits(model: Any, format: str) -> bool:
    """Whether `enable` takes the model's widths in this format. The stand-in's are always taken."""
    modules = [module for module in stock.attentions(model) if not stock.is_windowed(module)]
    return not any(checks.misfit(module, FORMATS[format]) for module in modules)


@torch.no_grad()
def _predict(model: Any, form: Form, sample: Sample) -> tuple[Tensor, Tensor]:
    """After the prompt: log-probabilities, and attention outputs `[layers, tokens, width]`."""
    if has_latents(model):
        integration.enable(model, form.format, rotate=form.rotate, window=form.window)
    else:
        factored.enable(model, form)
    name = stock.cache_name(stock.parameters_of(type(model.base_model)))
    cached, logits = {name: DynamicCache(config=model.config), "use_cache": True}, []
    fed = sample.ids[:-1].to(model.device)
    model.base_model(fed[None, : sample.prompt], **cached)
    outputs: dict[Any, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks:
        for module in stock.attentions(model) or [layer.self_attn for layer in model.base_model.layers]:
            hook = module.register_forward_hook(lambda x, _, out: outputs[x].append(out[0][0].float().cpu()))
            hooks.callback(hook.remove)
        for chunk in fed[sample.prompt :].split(MAX_QUERIES):
            logits.append(model(chunk[None], **cached).logits[0].float().cpu())
    return torch.cat(logits).log_softmax(-1), torch.stack([torch.cat(own) for own in outputs.values()])


def measure(model: Any, samples: Iterable[Sample], forms: Sequence[Form]) -> list[Figures]:
    """For each form. What follows a sample's prompt is fed in steps that go through `decode`."""
    figures, sizes = [], []
    for sample in samples:
        baseline = want, want_outputs = _predict(model, Form("bf16"), sample)
        rows = []
        for form in forms:
            got, outputs = baseline if form == Form("bf16") else _predict(model, form, sample)
            errors = (outputs - want_outputs).norm(dim=(1, 2)) / want_outputs.norm(dim=(1, 2))
            kl, choices = (want.exp() * (want - got)).sum(-1), got.argmax(-1)
            loss = -got.gather(1, sample.targets[:, None])
            each = errors, kl, choices == want.argmax(-1), loss, choices == sample.targets
            rows.append([x.double().mean().item() for x in each])
        figures.append(rows)
        sizes.append(len(sample.targets))
    means = torch.tensordot(torch.tensor(sizes) / sum(sizes), torch.tensor(figures), 1)
    return [Figures(*row) for row in means.tolist()]
