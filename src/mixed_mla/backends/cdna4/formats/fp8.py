"""fp8. The scaled instruction takes the keys as they are. The values are read transposed, then widened."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.shapes import ROWS
from ..operands import QUARTER, column_numbers, left, relabel, right, sums_layout, unchanged
from ..query import SCALED, Scaled, load_for_splitting, read_twice, scaled_scores, split_query
from ..ring import Parts, read
from ..shapes import LATENT, SPAN, Reader


@gluon.jit
def fp8_query(latent: gl.tensor, rotary: gl.tensor) -> gl.tuple:
    return load_for_splitting(latent, column_numbers(LATENT, left(SCALED, 16)), rotary)


@gluon.jit
def fp8_scores(query: gl.tuple, span: Parts, scales: gl.tensor) -> gl.tensor:
    latent = read(span.latent.permute((1, 0)), right(SCALED, 16))
    return scaled_scores(query, Scaled(latent, None), Scaled(read_twice(span.rotary), None), "e4m3")


@gluon.jit
def fp8_values(span: Parts) -> gl.tensor:
    return read(span.latent, right(sums_layout(), 8))


@gluon.jit
def fp8_weights() -> gl.tensor:
    return gl.zeros([ROWS, SPAN], gl.bfloat16, left(QUARTER, 8))


@gluon.jit
def fp8_widen(values: gl.tensor, scales: gl.tensor, NUMBER: gl.constexpr) -> gl.tensor:
    return relabel(values.to(gl.bfloat16), right(QUARTER, 8))


FP8_READER = Reader(
    "fp8",
    bits=8,
    cell=gl.float8e4nv,
    depth=8,
    spans=1,
    programs_per_cu=2,
    padding=16,
    load_query=fp8_query,
    prepare_query=split_query,
    scores=fp8_scores,
    read_values=fp8_values,
    weights_like=fp8_weights,
    order_weights=unchanged,
    widen=fp8_widen,
    one_scale=True,
)
