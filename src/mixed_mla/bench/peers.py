"""Other projects' kernels, on the tokens of our problems, each in the arrangement that suits it best.

Copying, planning and quantizing a query all happen before the timing.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..formats import FORMATS, LATENT, ROTARY, WIDTH, Widths
from ..layouts import Sparse
from ..testing import TOLERANCE, Problem
from .cases import Case

PAGE = 64
MODULES = {
    "FlashMLA": ("flash_mla", "sgl_kernel.flash_mla"),
    "FlashInfer": ("flashinfer",),
    "PyTorch": ("torch",),
}
COARSE = 0.1  # the error allowed to a peer over fp8, where they round more than the cache


class Setting(NamedTuple):
    name: str
    prepare: Callable[[Problem], Callable[[], Tensor]]
    tolerance: float = TOLERANCE


@cache
def find(peer: str) -> ModuleType | None:
    """The original, not our interface of the same name."""
    for name in MODULES[peer]:
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        if not module.__name__.startswith("mixed_mla"):
            return module
    return None


def _paged(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in pages that follow one another, each request's count of pages, and its length."""
    data = problem.cache.data
    rows = data.view(torch.uint8).reshape(-1, data.shape[-1] * data.dtype.itemsize)
    filled = [torch.cat([own, own[:1].expand(-len(own) % PAGE)]) for own in problem.slots]
    lengths = torch.tensor([len(own) for own in problem.slots], dtype=torch.int32, device=data.device)
    return rows[torch.cat(filled)].view(data.dtype).view(-1, PAGE, WIDTH), -(-lengths // PAGE), lengths


def _four_axes(q: Tensor) -> Tensor:
    return q if q.ndim == 4 else q[:, None]


def _flash_mla(module: Any, problem: Problem) -> Callable[[], Tensor]:
    (pages, counts, lengths), q = _paged(problem), _four_axes(problem.q)
    table = (counts.cumsum(0) - counts)[:, None] + torch.arange(int(counts.max()), device=q.device)
    plan = module.get_mla_metadata()
    options: dict[str, Any] = {"softmax_scale": problem.softmax_scale, "causal": True}
    if problem.cache.format == "fp8":
        plan = module.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True)
        scale = FORMATS["fp8"].scale_for(q.abs().amax().float().reshape(1))
        q = (q.float() / scale).to(pages.dtype)
        options |= {"descale_q": scale, "descale_k": problem.cache.scales}
    arguments = q, pages[:, :, None], table.clamp(max=len(pages) - 1).int(), lengths, LATENT, *plan
    return lambda: module.flash_mla_with_kvcache(*arguments, **options)[0]


def _picked(problem: Problem) -> tuple[Tensor, Tensor]:
    """A copy of the pages, at their own stride, and the indices."""
    data = problem.cache.data
    pages = data.new_empty_strided(data.shape, data.stride()).copy_(data)
    pages[0] = 0  # FlashMLA reads slot 0 in place of a hole
    return pages.view(torch.float8_e4m3fn)[:, :, None], cast(Sparse, problem.layout).indices


def _flash_mla_sparse(module: Any, problem: Problem) -> Callable[[], Tensor]:
    pages, indices = _picked(problem)
    options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": problem.sinks}
    if problem.extra:
        options["extra_k_cache"], options["extra_indices_in_kvcache"] = _picked(problem.extra)
    arguments = _four_axes(problem.q), pages, None, None, LATENT, *module.get_mla_metadata()
    return lambda: module.flash_mla_with_kvcache(*arguments, problem.softmax_scale, **options)[0]


def _flashinfer(module: Any, backend: str, problem: Problem) -> Callable[[], Tensor]:
    (pages, counts, lengths), q = _paged(problem), _four_axes(problem.q)
    (batch, q_len, heads, _), steps = q.shape, partial(torch.arange, dtype=torch.int32, device=q.device)
    scale = None if problem.cache.scales is None else problem.cache.scales.item()
    wrapper = module.mla.BatchMLAPagedAttentionWrapper(
        q.new_empty(256 << 20, dtype=torch.uint8), backend=backend
    )
    wrapper.plan(
        steps(batch + 1) * q_len, torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        steps(len(pages)), lengths, heads, LATENT, ROTARY, PAGE, q_len > 1, problem.softmax_scale,
        q.dtype, pages.dtype, **({"scale_mode": "kv-per-tensor"} if scale else {}),
    )  # fmt: skip
    tensors = *q.flatten(0, 1).split([LATENT, ROTARY], -1), *pages.split([LATENT, ROTARY], -1)
    return partial(wrapper.run, *tensors, **({"ckv_scale": scale, "kpe_scale": scale} if scale else {}))


def _pytorch(fused: bool, problem: Problem) -> Callable[[], Tensor]:
    """Heads are the rows of one query."""
    keys, q = problem.cache.data.flatten(0, -2)[torch.stack(problem.slots)], problem.q
    values, scale = keys[..., :LATENT], problem.softmax_scale
    if fused:
        attend = torch.nn.functional.scaled_dot_product_attention
        return partial(attend, q[:, None], keys[:, None], values[:, None], scale=scale)
    wide: dict[str, Any] = {"out_dtype": torch.float32} if q.is_cuda else {}
    return lambda: torch.bmm(q, keys.mT, **wide).mul_(scale).softmax(-1).to(q.dtype) @ values


def settings(case: Case, device: torch.device) -> Iterator[tuple[str, Setting]]:
    """Each installed peer's ways to run a case, with the peer's name."""
    sparse, plain, usual = (
        case.layout == "sparse",
        case.format in ("bf16", "fp16"),
        case.encoding.widths == Widths(),
    )
    dense = not sparse and usual and not (case.sinks or case.tree or case.extra_length)
    if device.type == "cuda" and (module := find("FlashMLA")):
        if dense and plain:
            yield "FlashMLA", Setting("dense", partial(_flash_mla, module))
        elif dense and case.format == "fp8" and module.__name__.startswith("sgl_kernel"):
            yield "FlashMLA a8w8", Setting("dense", partial(_flash_mla, module), COARSE)
        elif sparse and case.format in ("fp8_block", "fp8_v4"):
            yield "FlashMLA", Setting("sparse", partial(_flash_mla_sparse, module))
    if device.type == "cuda" and (module := find("FlashInfer")) and dense and (plain or case.format == "fp8"):
        for backend in "fa3", "fa2":
            run = partial(_flashinfer, module, backend)
            yield "FlashInfer", Setting(backend, run, TOLERANCE if plain else COARSE)
    if dense and plain and case.q_len == 1 and case.first_length is None:
        yield "PyTorch", Setting("scaled_dot_product_attention", partial(_pytorch, True))
        yield "PyTorch", Setting("bmm and softmax", partial(_pytorch, False))
