"""MXFP4. The scaled instruction takes the codes and their E8M0 scales as they are, twice.

Its scales run along a product's depth, which suits the scores. In the sums the depth is the tokens, and a
scale covers 32 columns of one token. So the values are first multiplied by a matrix of ones and zeros, with
the columns as the depth. That scales them exactly, and leaves them transposed, as the sums take them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.arguments import Sizes, Tensors
from ...triton.shapes import ROWS
from ..operands import QUARTER, column_numbers, layout_of, left, relabel, right, row_numbers
from ..places import Tokens, addresses_of
from ..query import BLOCK, SCALED, Scaled, load_for_splitting, read_twice, scaled_scores, split_query
from ..ring import Parts, read
from ..shapes import LATENT, SPAN, WAVES, Reader

BLOCKS = gl.constexpr(LATENT // BLOCK)
# A row of its left operand is one block of two tokens, 32 apart.
PICKING = gl.constexpr(
    gl.amd.AMDMFMALayout(4, [32, 32, 64], transposed=False, warps_per_cta=[WAVES.value, 1])
)
# `[SPAN, 4]` words of four neighbouring scales, which the card loads from any address.
OF_KEYS = gl.constexpr(gl.BlockedLayout([1, 1], [16, 4], [WAVES.value, 1], [0, 1]))
OF_VALUES = gl.constexpr(gl.BlockedLayout([1, 1], [64, 1], [1, WAVES.value], [0, 1]))


def _codes_layout(lanes: list[list[int]], waves: list[list[int]]) -> gl.constexpr:
    """`[SPAN, bytes]`, with 64 bytes in a lane. In their natural order, Triton would take them apart."""
    own = [[0, size] for size in (1, 2, 4, 8, 32, 16)]
    return gl.constexpr(gl.DistributedLinearLayout(own, lanes, waves, [], [SPAN.value, LATENT.value // 2]))


KEY_CODES = _codes_layout([[1, 0], [2, 0], [4, 0], [8, 0], [0, 64], [0, 128]], [[16, 0], [32, 0]])
VALUE_CODES = _codes_layout([[1, 0], [2, 0], [4, 0], [8, 0], [16, 0], [32, 0]], [[0, 64], [0, 128]])


@gluon.jit
def _load_words(
    t: Tensors, s: Sizes, own: Tokens, span: gl.tensor, page: gl.tensor, columns: gl.tensor,
    LAYOUT: gl.constexpr, LAST: gl.constexpr, TYPE: gl.constexpr, WHOLE: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    numbers = row_numbers(SPAN, LAYOUT)
    start, cells = addresses_of(
        t.scales, s.scales, s, own, span, page, numbers, columns, LAST + 1, 1, WHOLE, C
    )
    if C.runs:
        cells = start + cells.to(gl.uint32).to(gl.int64)
    return gl.load(cells.to(gl.pointer_type(TYPE))).to(gl.int32)


@gluon.jit
def load_e8m0(
    t: Tensors, s: Sizes, own: Tokens, span: gl.tensor, page: gl.tensor, WHOLE: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """Of the latent keys, of the rotary ones twice over, and of the values."""
    keys, values = column_numbers(4, OF_KEYS), column_numbers(4, OF_VALUES)
    return (
        _load_words(t, s, own, span, page, 4 * keys, OF_KEYS, BLOCKS - 4, gl.int32, WHOLE, C),
        _load_words(t, s, own, span, page, BLOCKS + keys % 2, OF_KEYS, BLOCKS + 1, gl.uint8, WHOLE, C),
        _load_words(t, s, own, span, page, 4 * values, OF_VALUES, BLOCKS - 4, gl.int32, WHOLE, C),
    )


@gluon.jit
def _bytes_of(words: gl.tensor) -> gl.tensor:
    """`[SPAN, word, byte]`."""
    even, odd = gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)
    return gl.join(even, odd).reshape(SPAN, 4, 4)


@gluon.jit
def _with_scales(codes: gl.tensor, scales: gl.tensor) -> Scaled:
    LAYOUT: gl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(layout_of(codes), scales.shape)
    return Scaled(codes, relabel(scales.to(gl.uint8), LAYOUT))


@gluon.jit
def mxfp4_query(latent: gl.tensor, rotary: gl.tensor) -> gl.tuple:
    """The blocks are transposed, 4 by 4, so that those of a lane are the four of one word of scales."""
    k = column_numbers(LATENT, left(SCALED, 16))
    columns = k % BLOCK + k // BLOCK % 4 * (4 * BLOCK) + k // (4 * BLOCK) * BLOCK
    return load_for_splitting(latent, columns, rotary)


@gluon.jit
def mxfp4_scores(query: gl.tuple, span: Parts, scales: gl.tuple) -> gl.tensor:
    codes = read(span.latent, KEY_CODES).reshape(SPAN, 4, 4, BLOCK // 2).permute(2, 1, 3, 0)
    codes = relabel(codes.reshape(LATENT // 2, SPAN), right(SCALED, 16))
    latent = _with_scales(codes, _bytes_of(scales[0]).permute(0, 2, 1).reshape(SPAN, BLOCKS))
    return scaled_scores(query, latent, _with_scales(read_twice(span.rotary), scales[1]), "e2m1")


@gluon.jit
def _as_rows(x: gl.tensor) -> gl.tensor:
    """A quarter, from (half, token) by (wave, cell) to (wave, token) by (half, cell)."""
    return (
        x.reshape(2, 32, WAVES, x.shape[1] // WAVES).permute(2, 1, 0, 3).reshape(32 * WAVES, x.shape[1] // 2)
    )


@gluon.jit
def mxfp4_values(span: Parts) -> gl.tensor:
    return read(span.latent, VALUE_CODES)


@gluon.jit
def _picker() -> gl.tensor:
    """Its column (c // 16, half, c % 16) picks value c of that half of a row. 2 is the code of 1.0."""
    byte, n = row_numbers(BLOCK, right(PICKING, 16))[:, None], column_numbers(64, right(PICKING, 16))[None, :]
    picked = n // 16 % 2 * BLOCK + n // 32 * 16 + n % 16
    return gl.where(byte == picked // 2, 2 << picked % 2 * 4, 0).to(gl.uint8)


@gluon.jit
def mxfp4_weights() -> gl.tensor:
    like = gl.zeros([ROWS, SPAN], gl.bfloat16, left(QUARTER, 8))
    return like.reshape(ROWS, 2, 2, 2, 2, 4).permute(0, 3, 1, 4, 2, 5).reshape(ROWS, SPAN)


@gluon.jit
def mxfp4_order(weights: gl.tensor) -> gl.tensor:
    """The picking leaves the tokens in the order of their bits 4, 2, 5, 3, 1 and 0."""
    return weights.reshape(ROWS, 2, 2, 2, 2, 4).permute(0, 2, 4, 1, 3, 5).reshape(ROWS, SPAN)


@gluon.jit
def mxfp4_widen(values: gl.tensor, scales: gl.tuple, NUMBER: gl.constexpr) -> gl.tensor:
    rows = _with_scales(relabel(_as_rows(values), left(PICKING, 16)), _as_rows(scales[2] >> 8 * NUMBER))
    zeros = gl.zeros([32 * WAVES, 64], gl.float32, PICKING)
    exact = gl.amd.cdna4.mfma_scaled(rows.codes, rows.scales, "e2m1", _picker(), None, "e2m1", zeros)
    # The axes: wave, token bits 4, 3, 2 and 1 to 0, c // 16, token bit 5, c % 16.
    values = exact.to(gl.bfloat16).reshape(WAVES, 2, 2, 2, 4, 2, 2, 16).permute(1, 3, 6, 2, 4, 0, 5, 7)
    return relabel(values.reshape(SPAN, LATENT // 4), right(QUARTER, 8))


MXFP4_READER = Reader(
    "mxfp4",
    bits=4,
    cell=gl.uint8,
    padding=16,
    depth=8,
    spans=2,
    programs_per_cu=2,
    load_query=mxfp4_query,
    prepare_query=split_query,
    scores=mxfp4_scores,
    read_values=mxfp4_values,
    weights_like=mxfp4_weights,
    order_weights=mxfp4_order,
    widen=mxfp4_widen,
    load_scales=load_e8m0,
    unrolled=True,
)
