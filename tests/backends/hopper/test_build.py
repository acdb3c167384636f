"""The decode kernels compile with no GPU at hand, and keep their values in registers."""

import pytest
from support import assert_compiles_without_spills

from mixed_mla.backends.hopper import variants
from mixed_mla.formats import FORMATS, SIZED

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("format", ["bf16", "fp16", "fp8", "fp8_fnuz", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("mode", ["contiguous", "pages", "slots"])
@pytest.mark.parametrize("rows", variants.ROWS)
def test_variant_compiles_without_spills(format, mode, rows):
    assert_compiles_without_spills(variants.variant(FORMATS[format], mode, rows))


# Of the many others, those with the fewest registers to spare, and each width.
@pytest.mark.parametrize(
    ("sized", "mode", "rows", "options"),
    [
        (("fp8_v4", 512, 0), "slots", 64, ("sinks", "extra")),
        (("fp8_v4", 512, 0), "slots", 32, ("sinks", "extra")),
        (("fp8_block_fnuz", 512, 32), "slots", 64, ("sinks", "extra")),
        (("mxfp4", 512, 64), "pages", 64, ("sinks", "mask")),
        (("bf16", 512, 64), "pages", 64, ("sinks", "mask")),
        (("fp8", 512, 64), "slots", 64, ("sinks", "extra")),
        (("fp8", 512, 64), "pages", 64, ("batch_invariant",)),
        (("int6", 512, 64), "pages", 64, ()),
        (("int6", 512, 0), "slots", 16, ()),
        (("mxfp4_16", 512, 64), "slots", 64, ()),
        (("bf16", 256, 32), "pages", 64, ()),
        (("fp16", 128, 64), "contiguous", 64, ()),
        (("fp8", 128, 0), "pages", 16, ()),
    ],
    ids=str,
)
def test_other_widths_and_options_compile_without_spills(sized, mode, rows, options):
    assert_compiles_without_spills(variants.variant(SIZED[sized], mode, rows, frozenset(options)))
