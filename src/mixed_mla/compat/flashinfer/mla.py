"""`flashinfer.mla`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...api import decode
from ...cache import KVCache
from ...facts import Facts
from ...formats import LATENT, ROTARY
from ...layouts import PageList
from ...spec import FP8_QUERIES
from .._checks import refuse

__all__ = ["BatchMLAPagedAttentionWrapper"]


class _Plan(NamedTuple):
    q_indptr: Tensor
    layout: PageList
    heads: int
    rotary: int
    page_size: int
    causal: bool
    softmax_scale: float
    q_dtype: torch.dtype
    kv_dtype: torch.dtype


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    facts = Facts.of(name, tensor)
    facts.expect_dtype([dtype], ", as planned")
    if facts.shape != shape:
        raise facts.wrong_shape(shape)


class BatchMLAPagedAttentionWrapper:
    """The workspace only names the device. `backend` may be "auto", "fa2" or "fa3": all run ours."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        refuse(backend=backend not in ("auto", "fa2", "fa3"))
        buffers = {
            "qo_indptr": qo_indptr,
            "kv_indptr": kv_indptr,
            "kv_indices": kv_indices,
            "kv_len_arr": kv_len_arr,
        }
        for name, buffer in buffers.items():
            if use_cuda_graph and buffer is None:
                raise ValueError(f"use_cuda_graph needs a buffer for {name}.")
        self.device = float_workspace_buffer.device
        self._buffers = {name: x for name, x in buffers.items() if use_cuda_graph and x is not None}
        self._plan: _Plan | None = None

    def _keep(self, **given: Tensor) -> list[Tensor]:
        """On the device. A graph's replays read the constructor's buffers."""
        if not self._buffers:
            return [tensor.to(self.device, copy=True) for tensor in given.values()]
        for name, tensor in given.items():
            room = len(self._buffers[name])
            if tensor.ndim != 1 or len(tensor) > room or (len(tensor) < room and name != "kv_indices"):
                raise Facts.of(name, tensor).wrong_shape(f"one that fits its buffer of {room}")
        for name, tensor in given.items():
            self._buffers[name][: len(tensor)].copy_(tensor)
        return [self._buffers[name] for name in given]

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
        *,
        scale_mode: str = "default",
    ) -> None:
        """Only keeps its arguments. `kv_len_arr` is each request's whole length in tokens."""
        refuse(
            head_dim_ckv=head_dim_ckv != LATENT,
            head_dim_kpe=head_dim_kpe not in (0, ROTARY),
            q_data_type=q_data_type not in (torch.bfloat16, torch.float16),
            use_profiler=use_profiler,
            scale_mode=scale_mode not in ("default", "kv-per-tensor"),
        )
        q_indptr, indptr, pages, lengths = self._keep(
            qo_indptr=qo_indptr, kv_indptr=kv_indptr, kv_indices=kv_indices, kv_len_arr=kv_len_arr
        )
        self._plan = _Plan(
            q_indptr, PageList(indptr, pages, lengths=lengths),
            num_heads, head_dim_kpe, page_size, causal, sm_scale, q_data_type, kv_data_type,
        )  # fmt: skip

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The LSE is `[queries, heads]`, in base 2 unless asked otherwise."""
        unsupported = {"profiler_buffer": profiler_buffer, "kv_len": kv_len, "page_table": page_table}
        refuse(**{name: value is not None for name, value in unsupported.items()})
        refuse(o_scale=o_scale is not None, ckv_scale_arr=ckv_scale_arr is not None)
        if (plan := self._plan) is None:
            raise RuntimeError("Call plan before run.")
        rows, slots = (len(q_nope), plan.heads), (len(ckv_cache), plan.page_size)
        _expect("q_nope", q_nope, (*rows, LATENT), plan.q_dtype)
        _expect("q_pe", q_pe, (*rows, plan.rotary), plan.q_dtype)
        _expect("ckv_cache", ckv_cache, (*slots, LATENT), plan.kv_dtype)
        _expect("kpe_cache", kpe_cache, (*slots, plan.rotary), plan.kv_dtype)
        if lse is not None:
            _expect("lse", lse, rows, torch.float32)
        for name, value in ("ckv_scale", ckv_scale), ("kpe_scale", kpe_scale):
            if (plan.kv_dtype in FP8_QUERIES) != (value is not None) or not (
                value is None or 0 < value < math.inf
            ):
                raise ValueError(
                    f"{name} is {value}; expected a positive number with an fp8 cache, or else None."
                )

        if not plan.rotary:  # any of the token's own values will do, against zeros
            q_pe, kpe_cache = q_nope.new_zeros(*rows, ROTARY), ckv_cache[..., :ROTARY]
        scale = None
        if ckv_scale and kpe_scale:
            scale = q_nope.new_full((1,), ckv_scale, dtype=torch.float32)
            q_pe = q_pe if kpe_scale == ckv_scale else q_pe * (kpe_scale / ckv_scale)
        result = decode(
            (q_nope, q_pe), KVCache(ckv_cache, scales=scale, rope=kpe_cache), plan.layout,
            softmax_scale=plan.softmax_scale, causal=plan.causal,
            out=out, return_lse=bool(return_lse) or lse is not None, q_indptr=plan.q_indptr,
        )  # fmt: skip
        if isinstance(result, Tensor):
            return result
        out, natural = result
        lse = torch.mul(natural, 1 if return_lse_base_on_e else math.log2(math.e), out=lse)
        return (out, lse) if return_lse else out
