"""Where a plan's requests are: from FlashInfer's two forms to a layout on the device."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ... import Paged, PageList
from .._checks import expect

CSR = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
DENSE = ("cum_seq_lens_q", "block_tables", "seq_lens")
INDICES = (torch.int32, torch.int64)

Placed = tuple[Tensor, Paged | PageList]  # q_indptr, and the layout


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A list of pages ("CSR"), a table of pages ("dense"), or both. Lengths are in tokens.

    `max_q_len` sizes the original's launch, and changes no result.
    """

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> Self:
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> Self:
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> Self:
        return cls(
            qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len
        )


def _form(metadata: Any, names: tuple[str, ...]) -> list[Tensor]:
    """The checked tensors of one form, or none. The metadata may be of the original's class."""
    tensors = [getattr(metadata, name) for name in names]
    if all(tensor is None for tensor in tensors):
        return []
    batch = len(expect(names[0], tensors[0], ("batch + 1",), INDICES)) - 1
    shapes: dict[str, tuple[int | str, ...]] = {"kv_indptr": (batch + 1,), "kv_indices": ("pages",)}
    shapes["block_tables"] = batch, "max_pages"
    for name, tensor in zip(names[1:], tensors[1:], strict=True):
        expect(name, tensor, shapes.get(name, (batch,)), INDICES)
    return tensors


def _listed(q_indptr: Tensor, table: Tensor, lengths: Tensor, page_size: int) -> list[Tensor]:
    """The CSR form of dense metadata. It waits for the device."""
    counts = -(-lengths.to(table.device) // page_size)
    if (counts > table.shape[1]).any():
        raise ValueError(f"block_tables has {table.shape[1]} pages a request, too few for seq_lens.")
    pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    return [q_indptr, torch.nn.functional.pad(counts.cumsum(0), (1, 0)), pages, lengths]


def _check_agreement(csr: list[Tensor], dense: list[Tensor], page_size: int) -> None:
    q_indptr, table, lengths = dense
    for name, given, implied in zip(CSR, csr, _listed(q_indptr, table, lengths, page_size), strict=True):
        if not torch.equal(given[: len(implied)].cpu().long(), implied.cpu().long()) or (
            name != "kv_indices" and len(given) != len(implied)
        ):
            raise ValueError(f"metadata has both forms, but its {name} disagrees with the dense one.")


def _paged(q_indptr: Tensor, table: Tensor, lengths: Tensor) -> Placed:
    return q_indptr, Paged(table, lengths)


def _page_list(q_indptr: Tensor, indptr: Tensor, pages: Tensor, lengths: Tensor) -> Placed:
    return q_indptr, PageList(indptr, pages, lengths=lengths)


class Placement:
    """Puts each plan's metadata where `run`, or a graph that captured it, will read it."""

    def __init__(self, device: torch.device, graphed: bool, buffers: tuple[Tensor | None, ...]) -> None:
        self._device, self._graphed = device, graphed
        self._buffers: list[Tensor] = []
        self._borrowed: list[Tensor] = []
        if graphed and any(buffer is not None for buffer in buffers):
            for name, buffer in zip(CSR, buffers, strict=True):
                if buffer is None:
                    raise ValueError(f"use_cuda_graph needs a buffer for {name}.")
                self._buffers.append(expect(name, buffer, ("entries",), INDICES, device))

    def place(self, metadata: object, page_size: int) -> Placed:
        if not all(hasattr(metadata, name) for name in CSR + DENSE):
            raise TypeError(f"metadata is a {type(metadata).__name__}; expected an MLAPlanMetadata.")
        csr, dense = _form(metadata, CSR), _form(metadata, DENSE)
        if not csr and not dense:
            raise TypeError(f"plan needs metadata, with {', '.join(CSR)} or with {', '.join(DENSE)}.")
        if csr and dense:
            _check_agreement(csr, dense, page_size)
        if self._buffers:
            return self._fill(csr or _listed(dense[0], dense[1], dense[2], page_size))
        if self._graphed:
            return self._borrow(dense)
        copies = [tensor.to(self._device, copy=True) for tensor in csr or dense]
        return _page_list(*copies) if csr else _paged(*copies)

    def _fill(self, csr: list[Tensor]) -> Placed:
        """A graph's replays read the constructor's buffers."""
        for name, tensor, buffer in zip(CSR, csr, self._buffers, strict=True):
            if len(tensor) > len(buffer) or (len(tensor) < len(buffer) and name != "kv_indices"):
                raise ValueError(f"{name} has {len(tensor)} entries, but its buffer is for {len(buffer)}.")
        for tensor, buffer in zip(csr, self._buffers, strict=True):
            buffer[: len(tensor)].copy_(tensor)
        return _page_list(*self._buffers)

    def _borrow(self, dense: list[Tensor]) -> Placed:
        """With no buffers, they read the caller's table and lengths, which the caller changes in place."""
        if not dense or any(tensor.device != self._device for tensor in dense):
            raise ValueError(
                f"use_cuda_graph needs a buffer for each of {', '.join(CSR)}, "
                f"or dense metadata on {self._device}."
            )
        for name, tensor, first in zip(DENSE, dense, self._borrowed or dense, strict=True):
            if not tensor.is_set_to(first):
                raise ValueError(
                    f"{name} is not the tensor that a captured graph reads. Change that in place."
                )
        self._borrowed = dense
        return _paged(*dense)
