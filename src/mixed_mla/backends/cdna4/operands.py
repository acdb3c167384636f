"""Which lane holds what in the two products. A lane keeps to one query row in the results of both."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .shapes import LATENT, WAVES


@gluon.constexpr_function
def scores_layout(depth: int) -> gl.amd.AMDMFMALayout:
    """`[ROWS, tokens]`, from instructions of that depth. Each wave has 16 of every 64 tokens."""
    return gl.amd.AMDMFMALayout(4, [16, 16, depth], transposed=True, warps_per_cta=[1, WAVES.value])


PLAIN = gl.constexpr(scores_layout(32))


@gluon.constexpr_function
def sums_layout(columns: int = LATENT.value) -> gl.amd.AMDMFMALayout:
    """`[ROWS, columns]`. Each wave has neighbouring columns."""
    own = [1, columns // WAVES.value // 16]
    return gl.amd.AMDMFMALayout(4, [16, 16, 32], True, [1, WAVES.value], tiles_per_warp=own)


QUARTER = gl.constexpr(sums_layout(LATENT // 4))  # of the sums: see `quarters`


@gluon.constexpr_function
def left(result: gl.amd.AMDMFMALayout, width: int) -> gl.DotOperandLayout:
    """A lane holds `width` neighbours along the product's depth."""
    return gl.DotOperandLayout(0, result, width)


@gluon.constexpr_function
def right(result: gl.amd.AMDMFMALayout, width: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, result, width)


@gluon.constexpr_function
def layout_of(x: gl.tensor) -> Any:
    """As a constant, which is how a jit function must be given it."""
    return x.type.layout


@gluon.constexpr_function
def extent(x: gl.tensor | gl.shared_memory_descriptor, axis: int) -> int:
    return x.shape[axis]


@gluon.jit
def row_numbers(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def column_numbers(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def relabel(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Another name for the same registers: it does not compile if a value would change lanes."""
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def along(x: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """x, which lacks that axis of `like`, ready to be broadcast against it."""
    return gl.expand_dims(relabel(x, gl.SliceLayout(AXIS, layout_of(like))), AXIS)


@gluon.jit
def unchanged(x: gl.tensor) -> gl.tensor:
    return x


@gluon.jit
def quarters(x: gl.tensor) -> gl.tuple:
    """Each has a quarter of every wave's columns. Taking the sums one at a time spares registers."""
    pieces = x.reshape(x.shape[0], WAVES, 2, 2, x.shape[1] // WAVES // 4).permute(0, 1, 4, 3, 2)
    first, second = gl.split(pieces.reshape(x.shape[0], x.shape[1] // 4, 2, 2))
    return gl.split(first) + gl.split(second)


@gluon.jit
def whole(parts: gl.tuple) -> gl.tensor:
    """Undoes `quarters`."""
    x = gl.join(gl.join(parts[0], parts[1]), gl.join(parts[2], parts[3]))
    pieces = x.reshape(x.shape[0], WAVES, x.shape[1] // WAVES, 2, 2).permute(0, 1, 4, 3, 2)
    return pieces.reshape(x.shape[0], 4 * x.shape[1])
