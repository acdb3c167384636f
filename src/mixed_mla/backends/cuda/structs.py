"""Packs a kernel's arguments by the structs in its source, so that they are declared there alone.

It reads what those structs need: bases, and fields that are numbers, enums, pointers or earlier structs.
A struct has no braces among its fields, which come before its functions.
"""

import re
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

COMMON = Path(__file__).parent / "csrc" / "base.cuh"
CODES = {"int": "i", "u32": "I", "i64": "q", "float": "f", "Type": "i", "*": "Q"}


class Struct(NamedTuple):
    fields: dict[str, tuple[str, int]]  # each one's type and offset. A base goes by its type's name
    size: int
    alignment: int
    pack: Callable[..., bytes]  # takes each field by name, and one that is a struct as bytes


def _lay_out(declared: list[tuple[str, str]], known: Callable[[str], Struct]) -> Struct:
    codes, fields, widest = "=", {}, 1
    for kind, name in declared:
        code = CODES.get(kind) or f"{known(kind).size}s"
        alignment = struct.calcsize(code) if kind in CODES else known(kind).alignment
        codes += f"{-struct.calcsize(codes) % alignment}x"
        fields[name] = kind, struct.calcsize(codes)
        codes, widest = codes + code, max(widest, alignment)
    packing, names = struct.Struct(f"{codes}{-struct.calcsize(codes) % widest}x"), ", ".join(fields)
    # Real parameters, as a namedtuple gets them: a dictionary would cost each launch 2 µs.
    pack = eval(f"lambda *, {names}: pack({names})", {"pack": packing.pack})
    return Struct(fields, packing.size, widest, pack)


@cache
def read(source: Path, name: str) -> Struct:
    """A struct of that file or of base.cuh."""
    text = re.sub(r"//.*", "", COMMON.read_text(encoding="utf-8") + source.read_text(encoding="utf-8"))
    found = re.search(rf"^struct {name}\b(.*?)\{{(.*?)(?:\bDEVICE\b|\}};)", text, re.MULTILINE | re.DOTALL)
    if found is None:
        raise LookupError(f"{source.name} declares no struct {name}.")
    fields = [(base, base) for base in re.findall(r"\w+", found[1])]
    for kind, names in re.findall(r"(?:const )?(\w+)([^;]+);", found[2]):
        fields += [("*" if "*" in each else kind, each.strip("* \n")) for each in names.split(",")]
    return _lay_out(fields, lambda kind: read(source, kind))


@cache
def divisor(value: int) -> bytes:
    """`x * factor >> shift` is `x // value` for every x below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return read(COMMON, "Divisor").pack(value=value, factor=-(-(1 << shift) // value), shift=shift)


def slot_strides(strides: tuple[int, int]) -> bytes:
    page, slot = strides
    return read(COMMON, "SlotStrides").pack(page=page, slot=slot)
