"""The entry point of the GPU MODE `amd-mixed-mla` leaderboard."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..api import decode
from ..cache import KVCache
from ..data.facts import either
from ..formats import LATENT, ROTARY, WIDTH
from ..layouts import Ragged

__all__ = ["custom_kernel", "make_kernel"]

# q, kv_data, qo_indptr, kv_indptr, config
Data = tuple[Tensor, dict[str, Any], Tensor, Tensor, dict[str, Any]]
Kernel = Callable[[Data], Tensor]

TASK_FORMATS = ("bf16", "fp8", "mxfp4")
FIXED = {
    "num_kv_heads": 1,
    "qk_head_dim": WIDTH,
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROTARY,
    "v_head_dim": LATENT,
}


def make_kernel(format: str, *, backend: str | None = None) -> Kernel:
    """The entry point that reads `kv_data[format]`: "bf16", "fp8" or "mxfp4"."""
    if format not in TASK_FORMATS:
        raise ValueError(f"format is {format!r}; the task has {either(TASK_FORMATS)}.")

    def custom_kernel(data: Data) -> Tensor:
        q, kv_data, qo_indptr, kv_indptr, config = data
        for name, value in FIXED.items():
            if config.get(name, value) != value:
                raise ValueError(f"config[{name!r}] is {config[name]}; only {value} is supported.")
        values, scales = (kv_data[format], None) if format == "bf16" else kv_data[format]
        cache = KVCache(values, format, scales=scales)
        # Where the task promises one query to each request, q is already [batch, heads, 576].
        single = config["q_seq_len"] == 1 and q.shape[0] + 1 == qo_indptr.shape[0]
        q_indptr = None if single else qo_indptr
        scale = config["sm_scale"]
        return decode(q, cache, Ragged(kv_indptr), softmax_scale=scale, q_indptr=q_indptr, backend=backend)

    return custom_kernel


custom_kernel = make_kernel("fp8")  # the cache that the task's reference reads
