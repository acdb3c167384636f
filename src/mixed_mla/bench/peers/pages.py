"""A problem's tokens as the peers get them: in pages that follow one another."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import WIDTH
from ...testing import Problem

PAGE = 64


class Pages(NamedTuple):
    """The index tensors are int32."""

    data: Tensor  # [pages, PAGE, WIDTH]
    indptr: Tensor  # [batch + 1]: each request's first page
    table: Tensor  # [batch, the most pages of a request]
    lengths: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "Pages":
        data = problem.cache.data
        rows = data.view(torch.uint8).reshape(-1, data.shape[-1] * data.dtype.itemsize)
        filled = [torch.cat([own, own[:1].expand(-len(own) % PAGE)]) for own in problem.slots]
        pages = rows[torch.cat(filled)].view(data.dtype).view(-1, PAGE, WIDTH)
        lengths = torch.tensor([len(own) for own in problem.slots], dtype=torch.int32, device=data.device)
        counts = -(-lengths // PAGE)
        indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        table = indptr[:-1, None] + torch.arange(int(counts.max()), device=data.device)
        return cls(pages, indptr, table.clamp(max=len(pages) - 1).int(), lengths)

    @property
    def newest(self) -> Tensor:
        """The int64 slot of each request's last token."""
        return self.indptr[:-1].long() * PAGE + self.lengths - 1


Attend = Callable[[Tensor], Tensor]  # over `Pages.data`, or a copy of it
Planner = Callable[[Problem, Pages], Attend]


def four_axes(q: Tensor) -> Tensor:
    return q if q.ndim == 4 else q[:, None]
