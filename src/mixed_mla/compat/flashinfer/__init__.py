"""FlashInfer's MLA wrapper."""

from . import mla
from .mla import BatchMLAPagedAttentionWrapper

__all__ = ["BatchMLAPagedAttentionWrapper", "mla"]
