"""Planar pages: a page has all its tokens and then all their scales, so its shape is only nominal."""

from torch import Tensor

from ..formats import Format
from .facts import Facts


def check_planar(data: Facts, format: Format) -> None:
    size = format.planar_bytes
    data.expect_dtype(format.dtypes, f" for format {format.name!r}")
    if data.ndim != 3 or data.shape[2] != size:
        apart = f"[..., {format.token_bytes}] beside scales"
        raise data.wrong_shape(f"[pages, page_size, {size}] for format {format.name!r}, or {apart}")
    data.expect_dense_rows()
    if 0 not in data.shape and data.shape[1] > 1 and data.strides[1] != size:
        raise ValueError(
            f"data has a stride of {data.strides[1]} within a page; expected {size}. In format "
            f"{format.name!r} a page is one run of bytes."
        )


def planes_of(data: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Views of the tokens and of their scales, each `[pages, page_size, bytes]`."""
    pages, page_size, size = data.shape
    cut, whole = page_size * format.token_bytes, data.view(format.dtypes[0]).view(pages, page_size * size)
    tokens, scales = whole.split([cut, page_size * size - cut], 1)
    return (
        tokens.view(pages, page_size, format.token_bytes),
        scales.view(pages, page_size, size - format.token_bytes),
    )


def page_bytes(page_size: int, format: Format) -> int:
    """From page to page, as FlashMLA needs them: a whole number of tokens."""
    return -(-page_size * format.planar_bytes // format.token_bytes) * format.token_bytes
