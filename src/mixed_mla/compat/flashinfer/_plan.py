"""What `plan` declared, and how a `run` that keeps to it becomes a `decode`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import KVCache, Paged, PageList, decode
from ...formats import Widths
from .._checks import FP8, expect

Parts = tuple[Tensor, Tensor]  # latent, rotary
Scalar = float | Tensor | None


def parts(
    name: str,
    value: object,
    legacy: dict[str, Tensor | None],
    leading: tuple[int | str, int],
    widths: Widths,
    dtypes: tuple[torch.dtype, ...],
) -> Parts:
    """Views of a query or a cache: packed, a pair, or in the two `legacy` arguments.

    Where it comes both packed and as a pair, the caller vouches that they are the same.
    """
    if (value is None) == all(tensor is None for tensor in legacy.values()):
        raise TypeError(f"run takes either {name}, or {' and '.join(legacy)}.")
    names = list(legacy) if value is None else [f"{name}[0]", f"{name}[1]"]
    value = tuple(legacy.values()) if value is None else value
    match value:
        case (Tensor(), (latent, rest)) | ((latent, rest), Tensor()) | (latent, rest):
            latent = expect(names[0], latent, (*leading, widths.latent), dtypes)
            return latent, expect(names[1], rest, (*latent.shape[:2], widths.rotary), [latent.dtype])
    packed = expect(name, value, (*leading, widths.total), dtypes)
    return packed[..., : widths.latent], packed[..., widths.latent :]


def _scale(name: str, value: Scalar, of: str, tensor: Tensor) -> float:
    """As in the original, it is read on the host, and a graph keeps the value that it captured."""
    if (tensor.dtype in FP8) != (value is not None):
        raise ValueError(f"{name} goes with an fp8 {of}, always and only; this one has dtype {tensor.dtype}.")
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected one number.")
        if value.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{name} is on the device, and a graph is being captured. Pass a float.")
    number = 1.0 if value is None else float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} is {number}; expected a positive number.")
    return number


@dataclass(frozen=True)
class Plan:
    q_indptr: Tensor
    layout: Paged | PageList
    heads: int
    widths: Widths
    page_size: int
    causal: bool
    softmax_scale: float
    q_dtypes: tuple[torch.dtype, ...]
    kv_dtype: torch.dtype
    lse_mode: str | None  # None lets each run choose
    use_sinks: bool

    def attend(
        self,
        q: Parts,
        kv: Parts,
        q_scale: Scalar,
        ckv_scale: Scalar,
        kpe_scale: Scalar,
        sinks: Tensor | None,
        out: Tensor | None,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The LSE is in base e."""
        (q_nope, q_pe), (latent, rotary) = q, kv
        if q_scale is None and q_nope.dtype in FP8:
            q_scale = 1.0
        softmax_scale = self.softmax_scale * _scale("q_scale", q_scale, "query", q_nope)
        scale = _scale("ckv_scale", ckv_scale, "cache", latent)
        ratio = _scale("kpe_scale", kpe_scale, "cache", rotary) / scale
        if self.widths.rotary and ratio != 1:
            if q_nope.dtype in FP8:  # bf16 holds each of its values
                q_nope, q_pe = q_nope.bfloat16(), q_pe.bfloat16()
            q_pe = q_pe * ratio

        def on_device(number: float, tensor: Tensor) -> Tensor | None:
            return tensor.new_full((1,), number, dtype=torch.float32) if tensor.dtype in FP8 else None

        query, rope = ((q_nope, q_pe), rotary) if self.widths.rotary else (q_nope, None)
        cache = KVCache(latent, scales=on_device(scale, latent), rope=rope, latent=self.widths.latent)
        result = decode(
            query, cache, self.layout,
            softmax_scale=softmax_scale, causal=self.causal, out=out, return_lse=return_lse,
            q_indptr=self.q_indptr, q_scale=on_device(1.0, q_nope), sinks=sinks,
        )  # fmt: skip
        return (result, None) if isinstance(result, Tensor) else result
