"""The decode step of Multi-head Latent Attention over a mixed-precision cache."""

from .api import append, decode, dequantize, merge, quantize
from .cache import KVCache
from .layouts import Paged, PageList, Ragged, Sparse
from .runtime.inspection import explain, validate, warmup

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "PageList",
    "Paged",
    "Ragged",
    "Sparse",
    "append",
    "decode",
    "dequantize",
    "explain",
    "merge",
    "quantize",
    "validate",
    "warmup",
]
