"""Compiles the MI355X kernel with no card, and reads its main loop.

`python tests/backends/cdna4/counts.py` prints the table of docs/cdna4.md.
"""

import re
from typing import NamedTuple

from mixed_mla.backends.cdna4 import attend, hints, plan
from mixed_mla.backends.cdna4.formats import READERS
from mixed_mla.backends.cdna4.shapes import WAVES, Variant
from mixed_mla.backends.triton import jit

ADDRESSING = {
    "contiguous": ("contiguous", True),
    "pages of 64": ("pages", True),
    "other pages": ("pages", False),
}
SIMDS = 4  # in a CU, each with a matrix unit
FLOPS_PER_CYCLE = {16: 1024, 8: 2048, 4: 4096}  # of a matrix unit, by the bits of the wider operand


class Counts(NamedTuple):
    variant: Variant
    text: str
    lds_bytes: int
    loop: list[str]  # the instructions that a wave runs in one turn of the main loop

    @property
    def tiles(self):
        return 2 if self.variant.unrolled else 1

    def matching(self, pattern):
        return [line for line in self.loop if re.match(pattern, line)]

    def per_token(self, count):
        return count * WAVES.value / (self.tiles * self.variant.tokens)

    def fact(self, name):
        return int(re.search(rf"\.{name}: +(\d+)", self.text)[1])

    @property
    def instructions(self):
        return self.per_token(len(self.loop))

    @property
    def matrix_cycles(self):
        """Of a CU, for each token."""
        return self.per_token(sum(map(_cycles, self.matching("v_mfma")))) / SIMDS

    @property
    def bytes_in_flight(self):
        """On a CU, when each of its programs has just received a tile and asked for no other yet."""
        copied = sum(16 if "dwordx4" in line else 4 for line in self.matching(r".*\blds$|global_load_lds"))
        return copied * 64 * WAVES.value // self.tiles * self.variant.format.programs_per_cu


def _cycles(product):
    rows, columns, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", product).groups())
    bits = 16 if "bf16" in product else 4 if "cbsz:4 blgp:4" in product else 8
    return 2 * rows * columns * depth / FLOPS_PER_CYCLE[bits]


def read(format, addressing):
    variant = Variant(READERS[format], *ADDRESSING[addressing])
    with hints.hinting():
        compiled = jit.compile_kernel(attend.attend_cdna4, variant, "gfx950", **plan.COMPILER)
    text, loops = compiled.asm["amdgcn"], {}
    for block in re.split(r"\n(?=\.LBB\d+_\d+:|; %bb\.)", text):
        if inside := re.search(r"Header=(\w+) Depth=2|^\.L(\w+):(?s:.*?)Loop Header: Depth=2", block):
            loops.setdefault(inside[1] or inside[2], []).extend(re.findall(r"\n\t([a-z][^;\n]*\w)", block))
    # The other loop with products takes a split's last tiles, and masks their scores.
    with_products = (loop for loop in loops.values() if any(line.startswith("v_mfma") for line in loop))
    (main,) = (loop for loop in with_products if not any(line.startswith("v_cndmask") for line in loop))
    return Counts(variant, text, compiled.metadata.shared, main)


if __name__ == "__main__":
    for format in READERS:
        for addressing in ADDRESSING:
            own = read(format, addressing)
            print(
                f"{format}, {addressing}: {own.instructions:.2f} instructions a token,",
                f"{own.per_token(len(own.matching('s_'))):.1f} of them scalar,",
                f"{own.matrix_cycles:.1f} matrix cycles, {own.bytes_in_flight / 1024:.0f} KB in flight,",
                f"{own.lds_bytes / 1024:.0f} KB of LDS,",
                f"{own.fact('vgpr_spill_count')} registers spilled outside the loop",
                flush=True,
            )
