"""The two launches of a decode call."""

from typing import Any

import torch

from .arguments import Sizes, Tensors
from .attend import attend
from .jit import Launch, describe, load
from .partials import COMBINERS, PARTIAL_BYTES, combine
from .shapes import ROWS, Shape

MAX_CREW = 32  # programs: 128 heads of 4 queries in one pass


def kernels(shape: Shape) -> list[tuple[Any, dict[str, Any]]]:
    """Each with its compiler's options."""
    matrices = {"matrix_instr_nonkdim": 16} if shape.amd else {}
    overlap = {"launch_pdl": True} if shape.overlaps else {}
    return [
        (attend, {"num_warps": shape.tile.warps, "num_stages": shape.tile.stages, **matrices}),
        (combine, {"num_warps": 1, "num_stages": 1, **overlap}),
    ]


def divide(shape: Shape, rows: int, device: torch.device) -> tuple[int, int]:
    """Workers, and the programs in each one's crew, for requests of about so many rows."""
    programs, needed = describe(device)[1] * shape.tile.programs_per_sm, -(-rows // ROWS.value)
    passes = -(-needed // min(MAX_CREW, programs))
    crew = -(-needed // passes)
    return programs // crew, crew


def scratch_bytes(sizes: Sizes) -> int:
    return 2 * sizes.workers * sizes.crew * PARTIAL_BYTES.value


def launcher(shape: Shape, sizes: Sizes, device: torch.device) -> Launch:
    """`launch(softmax_scale, **addresses)`, with the names of `Tensors`."""
    start, finish = (load(function, shape, device, **options) for function, options in kernels(shape))
    programs, size = sizes.workers * sizes.crew, scratch_bytes(sizes)

    def launch(softmax_scale: float, **addresses: int) -> None:
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        tensors = Tensors(**addresses, scratch=scratch.data_ptr())
        start((programs, 1, 1), tensors, sizes, softmax_scale)
        if not sizes.invariant:
            finish((programs, COMBINERS.value, 2), tensors, sizes)

    return launch
