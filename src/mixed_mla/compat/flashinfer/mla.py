"""`flashinfer.mla`."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from ...formats import Widths
from ...formats.description import LATENTS, ROTARIES
from .._checks import FP8, HALVES, expect, expect_choice, refuse
from ._metadata import MLAPlanMetadata, Placement
from ._plan import Plan, Scalar, parts

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]


T = TypeVar("T")


def _given(name: str, value: T | None) -> T:
    if value is None:
        raise TypeError(f"plan needs {name}.")
    return value


class BatchMLAPagedAttentionWrapper:
    """The workspace only names the device. Each accepted `backend` and `fp8q_backend` runs our kernels."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        refuse(backend=backend not in ("auto", "fa2", "fa3"))
        expect_choice("fp8q_backend", fp8q_backend, "auto", "specialized", "dequant")
        self.device = float_workspace_buffer.device
        self._placement = Placement(
            self.device, use_cuda_graph, (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        )
        self._plan: Plan | None = None

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Only keeps its arguments. `run` must keep to `lse_mode` and `use_sinks`, and takes either layout.

        `enable_pdl` tunes the original's launch, and changes no result.
        """
        num_heads, head_dim_kpe = _given("num_heads", num_heads), _given("head_dim_kpe", head_dim_kpe)
        page_size, causal = _given("page_size", page_size), _given("causal", causal)
        sm_scale, q_data_type = _given("sm_scale", sm_scale), _given("q_data_type", q_data_type)
        head_dim_ckv, kv_data_type = (
            _given("head_dim_ckv", head_dim_ckv),
            _given("kv_data_type", kv_data_type),
        )
        result_dtype = torch.bfloat16 if q_data_type in FP8 else q_data_type
        refuse(
            head_dim_ckv=head_dim_ckv not in LATENTS,
            head_dim_kpe=head_dim_kpe not in ROTARIES,
            page_size=page_size < 1,
            q_data_type=q_data_type not in HALVES + FP8,
            kv_data_type=kv_data_type not in (q_data_type, *FP8),
            use_profiler=use_profiler,
            output_dtype=output_dtype not in (None, result_dtype),
            output_scale=output_scale != "none",
            scale_mode=scale_mode not in ("default", "kv-per-tensor"),
            skip_softmax=skip_softmax,
        )
        expect_choice("query_layout", query_layout, "packed", "split", None)
        expect_choice("kv_cache_layout", kv_cache_layout, "packed", "split", None)
        expect_choice("lse_mode", lse_mode, "none", "base2", "basee")
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens
        if metadata is None:
            metadata = MLAPlanMetadata(*flat)
        elif any(value is not None for value in (*flat, max_q_len)):
            raise ValueError("plan takes either metadata, or its fields as arguments.")
        declared = None if qo_indptr is not None and lse_mode == "none" else lse_mode  # the old form has none
        widths = Widths(int(head_dim_ckv), int(head_dim_kpe))
        self._plan = Plan(
            *self._placement.place(metadata, page_size), num_heads, widths, page_size, causal, sm_scale,
            tuple(dict.fromkeys([q_data_type, result_dtype])), kv_data_type, declared, use_sinks,
        )  # fmt: skip

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: object = None,
        kv_cache: object = None,
        ckv_scale: Scalar = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: Scalar = None,
        q_scale: Scalar = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Scalar = None,
        bmm2_scale: Scalar = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The LSE is `[queries, heads]`, in base 2 unless asked otherwise. It includes the sinks."""
        refuse(
            profiler_buffer=profiler_buffer is not None,
            kv_len=kv_len is not None,
            page_table=page_table is not None,
            o_scale=o_scale is not None,
            ckv_scale_arr=ckv_scale_arr is not None,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor is not None,
            bmm1_scale=bmm1_scale is not None,
            bmm2_scale=bmm2_scale is not None,
        )
        if (plan := self._plan) is None:
            raise RuntimeError("Call plan before run.")
        legacy_q, legacy_kv = (
            {"q_nope": q_nope, "q_pe": q_pe},
            {"ckv_cache": ckv_cache, "kpe_cache": kpe_cache},
        )
        q = parts("query", query, legacy_q, ("queries", plan.heads), plan.widths, plan.q_dtypes)
        kv = parts("kv_cache", kv_cache, legacy_kv, ("pages", plan.page_size), plan.widths, (plan.kv_dtype,))
        wants_lse = bool(return_lse) or lse is not None
        mode = "basee" if return_lse_base_on_e else "base2" if wants_lse else "none"
        if plan.lse_mode not in (None, mode):
            raise ValueError(
                f"lse_mode was planned as {plan.lse_mode!r}, but return_lse, lse and return_lse_base_on_e "
                f"ask for {mode!r}."
            )
        if plan.use_sinks != (sinks is not None):
            raise ValueError("sinks go with a plan that has use_sinks=True, always and only.")
        if sinks is not None:
            sinks = expect("sinks", sinks, (plan.heads,), [torch.float32], q[0].device).detach().contiguous()
        if lse is not None:
            expect("lse", lse, q[0].shape[:2], [torch.float32], q[0].device)

        out, natural = plan.attend(q, kv, q_scale, ckv_scale, kpe_scale, sinks, out, wants_lse)
        if natural is None:
            return out
        lse = torch.mul(natural, 1 if return_lse_base_on_e else math.log2(math.e), out=lse)
        return (out, lse) if return_lse else out
