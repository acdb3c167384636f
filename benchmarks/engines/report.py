"""Results as Markdown tables."""

from collections.abc import Iterable
from typing import Any

from engine import OURS, Setup

Results = dict[Setup, dict[str, Any]]

MOST_ERROR = 1.1  # times that of the engine's own back end


def _table(columns: list[str], rows: Iterable[list[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def _peers(ours: Setup, results: Results) -> list[Setup]:
    same = ours.model, ours.cache, ours.drafts
    return [x for x in results if x.backend != OURS and (x.model, x.cache, x.drafts) == same]


def _ours(results: Results) -> list[Setup]:
    return [setup for setup in results if setup.backend == OURS]


def error_ratio(ours: Setup, results: Results) -> float | None:
    peers = [results[peer]["error"]["mean"] for peer in _peers(ours, results)]
    return results[ours]["error"]["mean"] / min(peers) if peers else None


def accuracy(results: Results) -> str:
    rows: list[list[object]] = []
    for setup, result in results.items():
        ratio = error_ratio(setup, results) if setup.backend == OURS else None
        model = f"{setup.model.heads} heads of {setup.model.latent} + {setup.model.rotary}"
        model += f", top {setup.model.topk}" if setup.model.topk else ""
        model += f", {setup.branches} branches" if setup.branches > 1 else ""
        errors = [f"{result['error'][name]:.4f}" for name in ("mean", "worst_request")]
        facts = ", ".join(f"{name} {value}" for name, value in result["facts"].items())
        rows.append([model, setup.cache, setup.backend, *errors, f"{ratio:.2f}" if ratio else "", facts])
    return _table(["model", "cache", "back end", "mean error", "worst request", "ratio", "facts"], rows)


def speed(results: Results) -> str:
    """Each cell is ours, then that of the peer with the most tokens a second."""
    figures = {
        "tokens a second": ("tokens_per_s", ",.0f"),
        "ms a step": ("step_ms", ".2f"),
        "GPU ms a step": ("gpu_ms", ".2f"),
        "attention, µs a layer": ("attention_us", ".1f"),
        "append, µs a layer": ("append_us", ".1f"),
    }
    rows: list[list[object]] = []
    for ours in _ours(results):
        for shape, own in results[ours]["shapes"].items():
            peers = {peer.backend: results[peer]["shapes"][shape] for peer in _peers(ours, results)}
            best = max(peers, key=lambda name: peers[name]["tokens_per_s"], default="")
            both = [own, peers[best]] if best else [own]
            cells = [
                " / ".join(f"{x[key]:{form}}" for x in both if key in x) for key, form in figures.values()
            ]
            rows.append([ours.model.heads, ours.cache, shape, best, *cells])
    return _table(["heads", "cache", "requests", "peer", *figures], rows)


def capacity(results: Results) -> str:
    """From the engine's own plan for its cache."""
    per_gib = {
        setup.cache: 2**30 * results[setup]["facts"]["slots"] / results[setup]["facts"]["cache_bytes"]
        for setup in _ours(results)
    }
    least = min(per_gib.values(), default=0)
    rows: list[list[object]] = [[cache, f"{x:,.0f}", f"{x / least:.2f}"] for cache, x in per_gib.items()]
    return _table(["cache", "tokens in a GiB", "times as many"], rows)
