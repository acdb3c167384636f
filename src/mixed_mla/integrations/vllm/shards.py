"""Drafts under context parallelism.

A request's tokens are dealt to the ranks in turns, so a rank's last tokens are not the drafts', and a causal
mask over its share would be wrong. Each query becomes a request that sees its own share of the sequence.
"""

import torch
from torch import Tensor

from ... import Paged


class Shard:
    """One rank's. It keeps the tensors of its layouts, since a graph replays over their addresses."""

    def __init__(self, rank: int, ranks: int, turn: int, most_queries: int) -> None:
        self.rank, self.ranks, self.turn, self.most_queries = rank, ranks, turn, most_queries
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # by the width of a table

    def share(self, lengths: Tensor) -> Tensor:
        """How many of a sequence's first `lengths` tokens this rank has."""
        lap = self.ranks * self.turn
        return lengths // lap * self.turn + (lengths % lap - self.rank * self.turn).clamp(0, self.turn)

    def by_query(self, table: Tensor, lengths: Tensor, q_indptr: Tensor, queries: int) -> Paged:
        """`lengths` are of whole sequences. A query of no request sees nothing."""
        if (width := table.shape[1]) not in self.kept:
            self.kept[width] = table.new_empty(self.most_queries, width), lengths.new_empty(self.most_queries)
        own_table, own_lengths = (kept[:queries] for kept in self.kept[width])
        rows, ends = torch.arange(queries, dtype=q_indptr.dtype, device=table.device), q_indptr[1:]
        request = torch.searchsorted(ends, rows, right=True).clamp_(max=len(lengths) - 1)
        later = ends[request] - 1 - rows
        own_table.copy_(table[request])
        own_lengths.copy_(self.share((lengths[request] - later).clamp_(min=0) * (later >= 0)))
        return Paged(own_table, own_lengths)
