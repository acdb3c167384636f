"""The decode step of Multi-head Latent Attention over a mixed-precision cache."""

from .api import append, decode, dequantize, merge, quantize
from .cache import KVCache
from .inspection import explain, validate, warmup
from .layouts import Paged, PageList, Ragged, Sparse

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
