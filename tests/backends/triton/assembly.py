"""Compiles the Triton kernels for a card that need not be here, and reads their assembly.

`python tests/backends/triton/assembly.py gfx950` prints the counts for each format.
With `256 32` after that, they are for those widths. Each has a line for each height of a program.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import triton

from mixed_mla.backends.triton import jit, plan
from mixed_mla.backends.triton.elements import BF16, FP16
from mixed_mla.backends.triton.formats import TRAITS
from mixed_mla.backends.triton.shapes import Shape
from mixed_mla.formats import FORMATS, SIZED

NOTABLE = re.compile(
    r"v_mfma|v_cvt_\w*fp[48]|(buffer|global)_load|scratch_|ds_|s_barrier|HG?MMA|BAR|LD[GSL]|ST[SL]"
)


class Summary(NamedTuple):
    registers: int
    shared_bytes: int
    loop: Counter  # the opcodes that a warp runs for a tile


def shape_for(arch, format, query=None, widths=None, **others):
    """`query` names the format whose element q has. By default that is the result's."""
    result = FP16 if "fp16" in (format, query) else BF16
    element = TRAITS[query].element if query else result
    widths = widths or FORMATS[format].widths
    return Shape(arch, TRAITS[format], *widths, query=element, result=result, **others)


def _amd(compiled):
    text = compiled.asm["amdgcn"]
    loops = {}
    for block in re.split(r"\n(?=\.LBB\d+_\d+:|; %bb\.)", text):
        if inside := re.search(r"Header=(\w+) Depth=2|^\.L(\w+):(?s:.*?)Loop Header: Depth=2", block):
            loops.setdefault(inside[1] or inside[2], []).extend(re.findall(r"\n\t([a-z]\w+)", block))
    return int(re.search(r"\.vgpr_count: +(\d+)", text)[1]), loops.values()


def _nvidia(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        text = subprocess.check_output(command, text=True)
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w\s+)?([\w.]+)([^;]*);", text)
    opcodes = [opcode for opcode, _ in lines]
    loops = [
        opcodes[int(operands.split()[-1], 16) // 16 : index + 1]  # 16 bytes an instruction
        for index, (opcode, operands) in enumerate(lines)
        if opcode.split(".")[0] == "BRA"
    ]
    return int(re.search(r"REG:(\d+)", text)[1]), loops


def summarise(shape):
    attend, _ = (
        jit.compile_kernel(kernel, shape, shape.arch, **options) for kernel, options in plan.kernels(shape)
    )
    registers, loops = (_amd if shape.amd else _nvidia)(attend)
    products = [
        loop for loop in loops if any(opcode.startswith(("HMMA", "HGMMA", "v_mfma")) for opcode in loop)
    ]
    return Summary(registers, attend.metadata.shared, Counter(min(products, key=len)))


def report(shape):
    registers, shared_bytes, loop = summarise(shape)
    per_token = loop.total() * shape.tiling.warps / shape.tokens * 16 / shape.rows
    print(
        f"{shape.arch} {shape.format.name} {shape.latent} + {shape.rotary} {shape.mode}, {shape.rows} rows: "
        f"{per_token:.0f} warp instructions a token for 16 rows, {registers} registers, "
        f"{shared_bytes / 1024:.0f} KB shared\n ",
        *(f"{opcode}:{count}" for opcode, count in loop.most_common() if NOTABLE.match(opcode)),
        flush=True,
    )


if __name__ == "__main__":
    widths = tuple(map(int, sys.argv[2:]))
    for format in TRAITS:
        if not widths or (format, *widths) in SIZED:
            shape = shape_for(sys.argv[1], format, widths=widths)
            for rows in shape.heights:
                report(replace(shape, rows=rows))
