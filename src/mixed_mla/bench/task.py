"""The leaderboard's task: its inputs, its lenient verdict, and two checks that see what that one cannot."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from .. import api, reference
from ..cache import KVCache
from ..compat.aiter import dtypes
from ..compat.gpumode import FIXED, TASK_FORMATS, Data, Kernel
from ..formats import LATENT, WIDTH
from ..layouts import Ragged
from ..testing import relative_error

HEADS, SOFTMAX_SCALE = 16, WIDTH**-0.5
FORGIVEN, TASK_TOLERANCE = 0.05, 0.1  # the share of elements that may miss, and by how much the rest may


@dataclass
class Task:
    batch: int
    length: int
    device: torch.device

    def __post_init__(self) -> None:
        random = torch.Generator(self.device).manual_seed(0)
        self.q, self.latents = (
            torch.randn(*shape, WIDTH, dtype=torch.bfloat16, device=self.device, generator=random)
            for shape in ((self.batch, HEADS), (self.batch * self.length, 1))
        )
        self.qo_indptr = torch.arange(self.batch + 1, dtype=torch.int32, device=self.device)
        self.kv_indptr = self.qo_indptr * self.length
        fp8 = api.quantize(self.latents, "fp8_fnuz" if dtypes.fp8 == torch.float8_e4m3fnuz else "fp8")
        self.caches = {
            "bf16": KVCache(self.latents),
            "fp8": fp8,
            "mxfp4": api.quantize(self.latents, "mxfp4"),
        }

    def data(self, q: Tensor) -> Data:
        fp8, fp4 = self.caches["fp8"], self.caches["mxfp4"]
        assert fp4.scales is not None
        kv_data = {
            "bf16": self.latents,
            "fp8": (fp8.data, fp8.scales),
            "mxfp4": (fp4.data.view(dtypes.fp4x2), fp4.scales[:, 0].view(dtypes.fp8_e8m0)),
        }
        sizes = {"batch_size": self.batch, "num_heads": HEADS, "q_seq_len": 1, "kv_seq_len": self.length}
        return q, kv_data, self.qo_indptr, self.kv_indptr, {**FIXED, **sizes, "sm_scale": SOFTMAX_SCALE}

    @cached_property
    def answers(self) -> dict[tuple[str, str], Tensor]:
        """In float64, by cache and query. The fp8 query is the one that the task's reference makes."""
        largest = torch.finfo(dtypes.fp8).max
        scale = self.q.abs().amax() / largest
        codes = (self.q / scale).clamp(-largest, largest).to(dtypes.fp8)
        queries = {"bf16": (self.q, None), "fp8": (codes, scale.float())}
        layout = Ragged(self.kv_indptr)
        return {
            (cache, name): reference.decode(
                q, self.caches[cache], layout, softmax_scale=SOFTMAX_SCALE, q_scale=q_scale
            )[0]
            for cache, (name, (q, q_scale)) in product(TASK_FORMATS, queries.items())
        }

    def closest(self, out: Tensor) -> tuple[str, str, float]:
        """The cache and the query whose answer this is nearest to, and its worst request's error."""
        cache, query = min(self.answers, key=lambda pair: relative_error(out, self.answers[pair]))
        return cache, query, max(map(relative_error, out, self.answers[cache, query]))

    def accepts(self, out: Tensor) -> bool:
        close = torch.isclose(out.double(), self.answers["fp8", "fp8"], TASK_TOLERANCE, TASK_TOLERANCE)
        return close.double().mean().item() >= 1 - FORGIVEN

    def lost_tokens(self, kernel: Kernel) -> int:
        """Each token in turn is made a head's query. Its key then dominates, and must come back."""
        keys = self.latents.view(self.batch, self.length, WIDTH)
        lost = torch.zeros(keys.shape[:2], dtype=torch.bool, device=self.device)
        for first in range(0, self.length, HEADS):
            positions = torch.arange(first, first + HEADS, device=self.device) % self.length
            want = keys[:, positions, :LATENT].float()
            distance = (kernel(self.data(keys[:, positions])) - want).norm(dim=-1)
            lost[:, positions] = ~(distance < 0.5 * want.norm(dim=-1))  # MXFP4 is 0.12 off; another token, 1
        return int(lost.sum())
