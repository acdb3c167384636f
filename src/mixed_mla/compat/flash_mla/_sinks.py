"""`attn_sink`: for each head, the score of one more token whose value is 0.

FlashMLA's LSE leaves it out. That of `decode(sinks=)` includes it, and nothing recovers the tokens' own part
from that once the sink dominates. So `decode` runs without sinks, and they take their share afterwards.
"""

import torch
from torch import Tensor


def drain(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """`lse` is `[batch, q_len, heads]`, and +inf for an empty row, whose zeros must not meet inf - inf."""
    out *= (lse - sinks.float().clamp(max=torch.finfo(torch.float32).max)).sigmoid_()[..., None]
