"""An indexer whose choice follows from positions alone. A real one's would flip with each rounding error."""

import torch


def picked(positions, count):
    """`[queries, count]`: the positions that each query sees, in no order, and then -1."""
    earlier = torch.arange(max(int(positions.max()) + 1, count))
    ranks = (earlier * 7919 + positions[:, None] * 104729) % 10007
    ranks, chosen = ranks.masked_fill(earlier > positions[:, None], -1).topk(count)
    return chosen.masked_fill(ranks < 0, -1).int()
