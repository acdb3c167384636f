"""The two launches of a decode call."""

from functools import cache
from typing import Any

import torch

from .arguments import NO_OPTIONS, Options, Sizes, Tensors
from .attend import attend
from .division import divide_among, programs_of
from .jit import Launch, describe, load
from .partials import COMBINERS, combine, partial_bytes
from .shapes import Shape
from .stretches import STRETCH, carry_bytes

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
    matrices = {"matrix_instr_nonkdim": 16} if shape.amd else {}
    overlap = {"launch_pdl": True} if shape.overlaps else {}
    return [
        (
            attend,
            {
                "num_warps": shape.tiling.warps,
                "num_stages": shape.tiling.stages,
                **matrices,
                **register_limit(shape),
            },
        ),
        (combine, {"num_warps": 1, "num_stages": 1, **overlap}),
    ]


def divide(shape: Shape, requests: int, queries: int, heads: int, device: torch.device) -> dict[str, Any]:
    programs = describe(device)[1] * shape.tiling.programs_per_sm
    return divide_among(programs, requests, queries, heads) | {"stretch": STRETCH}


@cache
def bytes_per_program(latent: int) -> int:
    """Kept, since a constexpr function takes microseconds."""
    return 2 * partial_bytes(latent) + carry_bytes(latent)


def scratch_bytes(shape: Shape, sizes: Sizes) -> int:
    return programs_of(sizes) * bytes_per_program(shape.latent)


def launcher(shape: Shape, sizes: Sizes, device: torch.device) -> Launch:
    """The launch takes addresses by the names of `Tensors`. Scratch memory is optional."""
    start, finish = (load(function, shape, device, **flags) for function, flags in kernels(shape))
    programs, size = programs_of(sizes), scratch_bytes(shape, sizes)

    def launch(
        softmax_scale: float, scratch: int = 0, options: Options = NO_OPTIONS, /, **addresses: int
    ) -> None:
        if not scratch:
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
            scratch = buffer.data_ptr()
        tensors = Tensors(**addresses, scratch=scratch)
        start((programs, 1, 1), tensors, sizes, softmax_scale, options)
        if not sizes.invariant:
            finish((programs, COMBINERS.value, 1), tensors, sizes)

    return launch
