"""bf16. Both products read the tile from LDS, the second transposed."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.shapes import ROWS
from ..operands import PLAIN, QUARTER, column_numbers, left, relabel, right, sums_layout, unchanged
from ..query import load_columns
from ..ring import Parts, read
from ..shapes import LATENT, ROTARY, SPAN, Reader


@gluon.jit
def bf16_query(latent: gl.tensor, rotary: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = left(PLAIN, 8)
    return (
        load_columns(latent, column_numbers(LATENT, LAYOUT), LAYOUT),
        load_columns(rotary, column_numbers(ROTARY, LAYOUT), LAYOUT),
    )


@gluon.jit
def bf16_scores(query: gl.tuple, span: Parts, scales: gl.tensor) -> gl.tensor:
    scores = gl.zeros([ROWS, SPAN], gl.float32, PLAIN)
    for i in gl.static_range(2):
        scores = gl.amd.cdna4.mfma(query[i], read(span[i].permute((1, 0)), right(PLAIN, 8)), scores)
    return scores


@gluon.jit
def bf16_values(span: Parts) -> gl.tensor:
    return read(span.latent, right(sums_layout(), 4))


@gluon.jit
def bf16_weights() -> gl.tensor:
    return gl.zeros([ROWS, SPAN], gl.bfloat16, left(QUARTER, 4))


@gluon.jit
def bf16_widen(values: gl.tensor, scales: gl.tensor, NUMBER: gl.constexpr) -> gl.tensor:
    return relabel(values, right(QUARTER, 4))


BF16_READER = Reader(
    "bf16",
    bits=16,
    cell=gl.bfloat16,
    depth=4,
    spans=1,
    programs_per_cu=1,
    padding=32,
    load_query=bf16_query,
    prepare_query=unchanged,
    scores=bf16_scores,
    read_values=bf16_values,
    weights_like=bf16_weights,
    order_weights=unchanged,
    widen=bf16_widen,
)
