"""Python packs each kernel's arguments where the compiler expects them."""

import re
import struct
import subprocess

import emulator
import pytest

from mixed_mla.backends.cuda import codec, jit, structs
from mixed_mla.backends.hopper import variants
from mixed_mla.formats import FORMATS

KERNELS = [
    (variants.variant(FORMATS["bf16"], "pages", 16), "arguments.cuh", "Arguments"),
    (codec.variant("append", FORMATS["bf16"], "sm_90"), "codec.cuh", "CodecArguments"),
    (codec.merge_variant("sm_90"), "merge.cu", "MergeArguments"),
]


def assertions(source, name):
    """Of the struct, and of those inside it."""
    layout = structs.read(source, name)
    yield f"static_assert(sizeof({name}) == {layout.size});"
    for field, (kind, offset) in layout.fields.items():
        if kind not in structs.CODES:
            yield from assertions(source, kind)
        first = (
            next(iter(structs.read(source, kind).fields)) if field == kind else field
        )  # a base has no name
        yield f"static_assert(__builtin_offsetof({name}, {first}) == {offset});"


@pytest.mark.parametrize(("variant", "file", "name"), KERNELS, ids=[name for *_, name in KERNELS])
def test_every_field_lies_where_the_compiler_puts_it(variant, file, name):
    source = variant.folder / file
    program = "\n".join(
        ['#include <array>\n#include "cuda.h"', f'#include "{source}"', *assertions(source, name)]
    )
    folders = [f"-I{folder}" for folder in (emulator.HERE, jit.SOURCES, variant.folder)]
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", "-xc++", *variant.flags, *folders, "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_fields_are_packed_by_name_and_none_may_be_left_out(tmp_path):
    source = tmp_path / "kernel.cu"
    source.write_text("struct Some {\n  int a;  // first\n  const u8 *b, *c;\n  Divisor d;\n};\n")
    pack, fields = structs.read(source, "Some").pack, {"d": structs.divisor(1), "c": 3, "b": 2}
    assert pack(**fields, a=-1) == struct.pack("i4xQQ3I4x", -1, 2, 3, 1, 2**31, 31)
    with pytest.raises(TypeError, match=re.escape("'a'")):
        pack(**fields)
