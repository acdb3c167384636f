"""The two launches of a decode call."""

from dataclasses import replace
from typing import Any

import torch

from .arguments import NO_OPTIONS, Options, Sizes, Tensors
from .attend import attend
from .division import divide_among, programs_of
from .jit import Launch, load
from .partials import COMBINER_ROWS, combine
from .pieces import attend_pieces, fold
from .shapes import Shape
from .stretches import STRETCH

SIMDS = 4  # in one of AMD's SMs
SM_REGISTERS = 1 << 16  # in one of NVIDIA's, which gives them to a thread by eights


def register_limit(shape: Shape) -> dict[str, int]:
    """The compiler's option that keeps all of an SM's programs resident, if one is needed."""
    resident, warps = shape.tiling.programs_per_sm, shape.tiling.warps
    if shape.amd:
        return {"waves_per_eu": resident * warps // SIMDS} if resident > 1 else {}
    return {"maxnreg": SM_REGISTERS // (32 * warps * resident) // 8 * 8} if resident > 2 else {}


def kernels(shape: Shape) -> list[tuple[Any, dict[str, Any]]]:
    """Each with its compiler's options."""
    first = {"num_warps": shape.tiling.warps, "num_stages": shape.tiling.stages, **register_limit(shape)}
    first |= {"matrix_instr_nonkdim": 16} if shape.amd else {}
    second = {"num_warps": 1, "num_stages": 1} | ({"launch_pdl": True} if shape.overlaps else {})
    if shape.invariant:
        unfused = {"enable_fp_fusion": False}
        return [(attend_pieces, first | unfused), (fold, second | unfused)]
    return [(attend, first), (combine, second)]


def tallest(shapes: list[Shape], rows: int) -> Shape:
    """Of those whose programs a request of so many rows would more than half fill. Or else the first."""
    return next((shape for shape in reversed(shapes) if shape.rows < 2 * rows), shapes[0])


def fitted(shape: Shape, rows: int) -> Shape:
    return tallest([replace(shape, rows=height) for height in shape.heights], rows)


def divide(shape: Shape, requests: int, queries: int, heads: int, sms: int) -> dict[str, Any]:
    programs = sms * shape.tiling.programs_per_sm
    return divide_among(programs, shape.rows, requests, queries, heads, shape.uneven) | {"stretch": STRETCH}


def scratch_bytes(shape: Shape, sizes: Sizes) -> int:
    return programs_of(sizes) * shape.room.size


def launcher(shape: Shape, sizes: Sizes, device: torch.device) -> Launch:
    """The launch takes addresses by the names of `Tensors`. Scratch memory is optional."""
    start, finish = (load(function, shape, device, **flags) for function, flags in kernels(shape))
    programs, size = programs_of(sizes), scratch_bytes(shape, sizes)
    finishers = shape.rows if shape.invariant else shape.rows // COMBINER_ROWS.value  # for each program

    def launch(
        softmax_scale: float, scratch: int = 0, options: Options = NO_OPTIONS, /, **addresses: int
    ) -> None:
        if not scratch:
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
            scratch = buffer.data_ptr()
        tensors = Tensors(**addresses, scratch=scratch)
        start((programs, 1, 1), tensors, sizes, softmax_scale, options)
        finish((programs, finishers, 1), tensors, sizes, options)

    return launch
