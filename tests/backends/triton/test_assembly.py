"""The kernels compile for cards that are not here, into the code that they are meant to be."""

import re

import pytest

pytest.importorskip("triton")

import triton.language as tl
from assembly import shape_for, summarise

from mixed_mla import formats
from mixed_mla.backends.triton import jit, merging, plan, quantize

SHARED_KB = {
    "gfx942": 64,
    "gfx950": 160,
    "sm_80": 99,
    "sm_90": 227,
    "sm_100": 227,
}  # sm_86 shares sm_80's tiles
SM_SHARED_KB = SHARED_KB | {"sm_80": 164, "sm_90": 228, "sm_100": 228}  # for all of its programs
RUNS = [shape_for(arch, format) for arch in SHARED_KB for format in ("bf16", "fp8", "mxfp4")]
# With 16 rows, sm_100's kernels are nearly sm_90's. MXFP4's tall loop spills a few registers.
RUNS = [plan.fitted(x, 128) if x.arch == "sm_100" and x.format.name != "mxfp4" else x for x in RUNS]
OTHERS = [
    shape_for("gfx942", "fp8_fnuz", mode="pages", runs=False, uneven=True),
    shape_for("gfx950", "fp8_block", mode="slots", runs=False),
    shape_for("gfx950", "mxfp4", "fp16", mode="pages"),
    shape_for("sm_80", "fp8_block", mode="slots", runs=False),
    shape_for("sm_80", "fp16", "fp8", mode="pages", wide=True, invariant=True),
    shape_for("sm_90", "fp8", mode="pages", runs=False),
    shape_for("sm_100", "fp8_fnuz", "fp8_fnuz", aligned=False),
    shape_for("gfx950", "fp8_v4", mode="slots", runs=False, sinks=True),
    shape_for("gfx942", "bf16", widths=(128, 0)),
    shape_for("sm_90", "mxfp4", widths=(128, 32), mode="pages", sinks=True, masked=True),
    shape_for("sm_90", "bf16", mode="pages", rows=64),  # which leaves least shared memory
]


def count(loop, pattern):
    return sum(times for opcode, times in loop.items() if re.match(pattern, opcode))


def products_of(opcode):
    """A warp's, in one instruction."""
    if opcode.startswith("HMMA.16816"):
        return 16 * 8 * 16
    sizes = re.match(r"(?:HGMMA\.|v_mfma_f32_)\d+x(\d+)x(\d+)", opcode)
    return 16 * int(sizes[1]) * int(sizes[2]) if sizes else 0


@pytest.mark.parametrize(
    "shape", RUNS + OTHERS, ids=lambda s: f"{s.arch}-{s.format.name}-{s.latent}-{s.mode}-{s.rows}"
)
def test_the_main_loop_uses_matrix_cores_and_wide_loads_and_spills_nothing(shape):
    registers, shared_bytes, loop = summarise(shape)
    lanes = shape.tiling.warps * (64 if shape.amd else 32)
    values, bits = shape.tokens * (shape.latent - shape.format.tail), shape.format.element.bits
    products = shape.rows * shape.tokens * (2 * shape.latent + shape.rotary)
    issued = shape.tiling.warps * sum(times * products_of(opcode) for opcode, times in loop.items())
    assert issued == products if shape.tall else issued >= products  # in a tall tile, no warp repeats another
    assert 128 * lanes * count(loop, r"\w+_load_dwordx4|LDG\S*\.128") >= values * bits
    assert count(loop, "scratch_|LDL|STL") == 0
    assert shared_bytes <= SHARED_KB[shape.arch] << 10
    if (resident := shape.tiling.programs_per_sm) > 1:
        assert resident * (shared_bytes + (0 if shape.amd else 1024)) <= SM_SHARED_KB[shape.arch] << 10
        assert resident * lanes * registers <= (128 if shape.amd else 64) << 10
    if shape.arch == "gfx950" and bits < 16:
        assert count(loop, rf"v_cvt_scalef32_pk_b?f16_fp{bits}") >= values // 2 // lanes


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_small_kernels_compile(arch):
    binary = "hsaco" if arch.startswith("gfx") else "cubin"
    compiled = [jit.compile_kernel(merging.merge, merging.Values(tl.bfloat16), arch)] + [
        jit.compile_kernel(kernel, quantize.encoding_of(format, tl.bfloat16), arch, **quantize.OPTIONS)
        for kernel in (quantize.append, quantize.gather)
        for format in formats.FORMATS.values()
        if format.name != "fp8_block_fnuz"  # which has nothing that the others lack
    ]
    assert all(kernel.asm[binary].startswith(b"\x7fELF") for kernel in compiled)
