"""A cache: encoded tokens in slots."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import formats
from .data.facts import MAX_COUNT, Facts, Raw, either, raw
from .data.planes import check_planar, page_bytes, planes_of
from .formats import LATENT, PLANAR, Format, Widths


@dataclass(frozen=True, eq=False)
class Pool:
    """The checked, static facts of a cache. Equal caches share one, so it hashes by identity."""

    format: Format
    data: Facts
    scales: Facts | None
    rope: Facts | None
    slots: int
    page_size: int  # 1 where `data` is [slots, width]

    @cached_property
    def widths(self) -> Widths:
        return self.format.widths

    @cached_property
    def token_tensors(self) -> list[Facts]:
        """The tensors that have a row for each slot."""
        scales = self.scales if self.format.scales_apart else None
        return [facts for facts in (self.data, self.rope, scales) if facts]

    @property
    def unbroken(self) -> bool:
        """Whether slots lie at even steps, from page to page too."""
        return all(page == self.page_size * slot for page, slot in map(self.strides, self.token_tensors))

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """Of `data`, `scales` and `rope`."""
        return tuple(facts.extent if facts else 0 for facts in (self.data, self.scales, self.rope))

    @cached_property
    def rotary_offset(self) -> int:
        """Bytes from the start of a row of `rope`, or of `data` where there is none, to the rotary values."""
        return 0 if self.rope else self.format.token_bytes - self.format.rotary_bytes

    @cached_property
    def part_strides(self) -> tuple[tuple[int, int], ...]:
        """The `strides` of the latent part, the rotary part and the scales."""
        return tuple(map(self.strides, (self.data, self.rope or self.data, self.scales)))

    def strides(self, facts: Facts | None) -> tuple[int, int]:
        """Bytes from page to page, and from slot to slot within a page, in a tensor of at most 3 axes."""
        if facts is None or facts not in self.token_tensors or facts.ndim == 1:
            return 0, 0
        if facts.ndim == 3:
            return facts.strides[0], facts.strides[1]
        return facts.strides[0] * self.page_size, facts.strides[0]


_F = TypeVar("_F")


def _fitting(facts: Facts, format: Format, by_bytes: dict[int, _F], hint: str = "") -> _F:
    """The one of several choices that has the tensor's bytes in a row."""
    facts.expect_dtype(format.dtypes, f" for format {format.name!r}")
    size = facts.dtype.itemsize
    if facts.ndim == 0 or facts.shape[-1] * size not in by_bytes:
        widths = either([count // size for count in by_bytes])
        raise facts.wrong_shape(f"a last axis of {widths} for format {format.name!r}{hint}")
    facts.expect_dense_rows()
    return by_bytes[facts.shape[-1] * size]


def _sized(format: Format, latent: int | None, data: Facts, rope: Facts | None) -> Format:
    """The format at the widths that the tensors have."""
    if rope is None:
        choices = {x.token_bytes: x for x in formats.with_latent(format.name, latent or LATENT)}
        if latent is None and format.rotary and format.blocks and not format.blocks.apart:
            # Without its rotary part it has the 528 bytes of DeepSeek-V4.1's token, whose scales are others.
            choices = {size: x for size, x in choices.items() if x.widths.rotary}
        hint = f" with latent={latent}" if latent else ". For other tokens, pass latent"
        return _fitting(data, format, choices, hint)
    if not format.separable:
        raise ValueError(f"rope cannot live apart in format {format.name!r}, which packs it into data.")
    latents = [latent] if latent else [widths.latent for widths in format.holds]
    latent = _fitting(data, format, {n * format.element.bits // 8: n for n in latents}, " when rope is given")
    format = _fitting(rope, format, {x.rotary_bytes: x for x in formats.with_latent(format.name, latent)})
    rope.expect_beside(data)
    if rope.shape[:-1] != data.shape[:-1]:
        raise rope.wrong_shape(f"{(*data.shape[:-1], rope.shape[-1])}, a row for each of data's")
    return format


def _looks_finer(row_bytes: int, format: Format) -> bool:
    """Whether a row of MXFP4's scales has twice their count, bare or padded to a multiple of 8 bytes."""
    twice = 2 * format.scale_bytes
    return format.name == "mxfp4" and twice <= row_bytes <= twice + -twice % 8


def _check_block_scales(scales: Facts, format: Format, data: Facts) -> None:
    assert format.blocks
    scales.expect_dtype([torch.uint8, format.blocks.scale.dtype])
    leading, count, block = data.shape[:-1], format.scale_bytes, format.blocks.size
    flat = scales.ndim == 2 and scales.shape[0] >= math.prod(leading)
    if not (flat or scales.shape[:-1] == leading) or scales.shape[-1:] < (count,):
        raise scales.wrong_shape(f"{(*leading, count)}, or {math.prod(leading)} rows or more of {count}")
    if _looks_finer(scales.shape[-1], format):
        raise ValueError(
            f"scales has {scales.shape[-1]} bytes a slot, which suggests one for each {block // 2} values, "
            f"and format {format.name!r} has one for each {block}. For SGLang's FP4 pool, pass format "
            f"'mxfp4_16'; no format reads NVFP4. If all but the first {count} are padding, pass "
            f"scales[..., :{count}]."
        )
    scales.expect_dense_rows()


def _check_scales(scales: Facts | None, format: Format, data: Facts) -> None:
    if scales is None:
        if format.one_scale or format.scales_apart:
            one = "one float32 in a tensor on the cache's device"
            needs = one if format.one_scale else f"{format.scale_bytes} E8M0 bytes for each slot"
            raise ValueError(f"Format {format.name!r} needs scales: {needs}.")
        return
    if not (format.one_scale or format.scales_apart):
        raise ValueError(f"Format {format.name!r} takes no scales.")
    scales.expect_beside(data)
    if format.scales_apart:
        _check_block_scales(scales, format, data)
        return
    scales.expect_dtype([torch.float32])
    if scales.shape not in ((), (1,)):
        raise scales.wrong_shape("() or (1,)")


@lru_cache(maxsize=1024)
def _describe(format: Format, latent: int | None, raw_data: Raw, raw_scales: Raw, raw_rope: Raw) -> Pool:
    data = Facts.required("data", raw_data)
    scales, rope = Facts.optional("scales", raw_scales), Facts.optional("rope", raw_rope)
    format = _sized(format, latent, data, rope)
    _check_scales(scales, format, data)
    slots = math.prod(data.shape[:-1])
    data.expect_at_most(slots, "slots")
    return Pool(format, data, scales, rope, slots, max(data.shape[1], 1) if data.ndim == 3 else 1)


def _viewed(tensors: Sequence[Tensor | None], dtypes: Sequence[torch.dtype | None]) -> tuple[Any, ...]:
    return tuple(
        x if x is None or dtype is None else x.view(dtype) for x, dtype in zip(tensors, dtypes, strict=True)
    )


class KVCache:
    """Encoded tokens, in tensors that are wrapped and never copied.

    Args:
        data: `[slots, width]` or `[pages, page_size, width]`. Outer strides are free.
        format: "bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "fp8_block_fnuz", "fp8_v4", "int6", "mxfp4"
            or "mxfp4_16". By default, what the dtype implies.
        scales: for fp8, one float32; for MXFP4, an E8M0 byte for each 32 values, or each 16 in mxfp4_16, in
            rows that may be padded. fp8_v4 has none where `data` is its planar `[pages, page_size, 584]`.
        rope: the rotary part, where it lives apart; `data` then holds the latent part alone.
        latent: how many leading values of a token are also its value vector: 128, 256 or 512. By default 512,
            or with `rope` all that `data` holds. The rest are rotary: 0, 32 or 64.

    The tensors' values may change at any time. Their shapes and strides may not.
    """

    _latent: int | None = None  # as it was given. A cache that the first release saved has none
    _views: tuple[Tensor, Tensor] | None = None  # of planar pages: they take longer to make than a launch

    def __init__(
        self,
        data: Tensor,
        format: str | None = None,
        *,
        scales: Tensor | None = None,
        rope: Tensor | None = None,
        latent: int | None = None,
    ) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"data is a {type(data).__name__}; expected a torch.Tensor.")
        self._format = formats.resolve(format, data.dtype)
        self._tensors = data, scales, rope
        if latent is not None:
            formats.check_latent(self._format, latent)
            self._latent = latent
        if not torch.compiler.is_compiling():  # compiled code is checked when it runs
            self._pool = self._describe()

    def _describe(self) -> Pool:
        format = formats.FORMATS[self._format]
        if format.planar_bytes and self.scales is None:
            check_planar(Facts.of("data", self.data), format)
        data, scales, rope = self._planes
        return _describe(format, self._latent, raw("data", data), raw("scales", scales), raw("rope", rope))

    _pool = cached_property(_describe)

    @property
    def _planes(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`tensors` as the pool describes them and the back ends take them: planar pages are two views."""
        if self._format in PLANAR and self.scales is None:
            if self._views is None or self._views[0].data_ptr() != self.data.data_ptr():
                self._views = planes_of(self.data, formats.FORMATS[self._format])
            return *self._views, self.rope
        return self._tensors

    def __getstate__(self) -> dict[str, object]:
        """Torch cannot unpickle a tensor of 8-bit floats, so those travel as bytes, beside their dtypes."""
        narrow = [x.dtype if x is not None and x.dtype.itemsize == 1 else None for x in self._tensors]
        tensors = _viewed(self._tensors, [dtype and torch.uint8 for dtype in narrow])
        state = {name: value for name, value in vars(self).items() if name not in ("_pool", "_views")}
        return state | {"_tensors": tensors, "_dtypes": narrow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors may have another device or address now, so they are described afresh at first use."""
        vars(self).update(state)
        data, scales, rope = _viewed(self._tensors, vars(self).pop("_dtypes", [None] * 3))
        format = formats.FORMATS[self._format]
        if scales is not None and format.scales_apart and _looks_finer(scales.shape[-1], format):
            scales = scales[..., : format.scale_bytes]  # the first release took such rows as padded
        self._tensors = data, scales, rope

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        format: str,
        *,
        scale: float | Tensor | None = None,
        device: torch.device | str | None = None,
        latent: int = LATENT,
        rotary: int | None = None,
    ) -> "KVCache":
        """A paged cache of zeros, to `append` to. fp8 needs `scale`: the largest value to come, over 448.

        By default `rotary` is 64, or 0 in fp8_v4.
        """
        for name, count, least in ("pages", pages, 0), ("page_size", page_size, 1):
            if not isinstance(count, numbers.Integral):
                raise TypeError(f"{name} is a {type(count).__name__}; expected an int.")
            if count < least:
                raise ValueError(f"{name} is {count}; expected {least} or more.")
        if pages * page_size > MAX_COUNT:
            raise ValueError(f"pages * page_size is {pages * page_size:,} slots; the limit is {MAX_COUNT:,}.")
        rotary = formats.find(format).widths.rotary if rotary is None else rotary
        cache = allocate(
            (pages, page_size), formats.sized(format, latent, rotary), scale, device, planar=True
        )
        cache.data.view(torch.uint8).zero_()
        return cache

    @property
    def data(self) -> Tensor:
        return self._tensors[0]

    @property
    def scales(self) -> Tensor | None:
        return self._tensors[1]

    @property
    def rope(self) -> Tensor | None:
        return self._tensors[2]

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`(data, scales, rope)`."""
        return self._tensors

    @property
    def format(self) -> str:
        return self._format

    @property
    def latent(self) -> int:
        """The width of a result of `decode`."""
        return latent_of(self._format, self._latent, self.data, self.rope)

    def __repr__(self) -> str:
        return f"KVCache({self.format!r}, shape={tuple(self.data.shape)}, device={self.data.device})"


torch.serialization.add_safe_globals([KVCache])


def latent_of(format: str, given: int | None, data: Tensor, rope: Tensor | None) -> int:
    """As `Pool.widths` has it, for compiled code, which has no pool while it is traced."""
    if given is None and rope is not None:
        return data.shape[-1] * data.dtype.itemsize * 8 // formats.FORMATS[format].element.bits
    return given or LATENT


def check_scale(name: str, scale: float) -> None:
    if not 2.0**-126 <= scale <= 2.0**127:
        raise ValueError(f"{name} is {scale}; expected a positive number in float32's normal range.")


def allocate(
    leading: tuple[int, ...],
    format: Format,
    scale: float | Tensor | None,
    device: torch.device | str | None,
    planar: bool = False,
) -> KVCache:
    """A cache whose data is not yet written. With `planar` its pages are so, if the format has such."""
    dtype = format.dtypes[0]
    if not format.one_scale:
        if scale is not None:
            raise ValueError(f"Format {format.name!r} takes no scale: only fp8 has one for all tokens.")
    elif scale is None:
        raise ValueError(
            f"Format {format.name!r} needs scale: the largest value to come, over {torch.finfo(dtype).max:g}."
        )
    elif not isinstance(scale, Tensor):
        if not isinstance(scale, numbers.Real):
            raise TypeError(f"scale is a {type(scale).__name__}; expected a float or a torch.Tensor.")
        scale = float(scale)
        check_scale("scale", scale)
    if planar and format.planar_bytes:
        (pages, page_size), size = leading, format.planar_bytes
        data = torch.zeros(pages, page_bytes(page_size, format), dtype=dtype, device=device)
        return KVCache(data[:, : page_size * size].view(pages, page_size, size), format.name)
    data = torch.empty((*leading, format.token_bytes // dtype.itemsize), dtype=dtype, device=device)
    if format.scales_apart:
        scale = data.new_zeros((*leading, format.scale_bytes))
    elif isinstance(scale, float):
        scale = data.new_full((1,), scale, dtype=torch.float32)
    return KVCache(data, format.name, scales=scale, latent=format.widths.latent)


def pool_of(cache: KVCache) -> Pool:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; expected a KVCache. Wrap it: KVCache(data).")
    return cache._pool


def addressable(pool: Pool) -> Pool:
    """For a cache whose slots are to be picked out."""
    if pool.data.ndim not in (2, 3):
        raise pool.data._replace(name="cache.data").wrong_shape("[slots, width] or [pages, page_size, width]")
    return pool
