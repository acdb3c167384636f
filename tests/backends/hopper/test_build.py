"""Every decode kernel compiles with no GPU at hand, and keeps its values in registers."""

import pytest
from support import assert_compiles_without_spills

from mixed_mla.backends.hopper import SERVES, variants
from mixed_mla.formats import FORMATS

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("format", SERVES.formats)
@pytest.mark.parametrize("mode", ["contiguous", "pages", "slots"])
@pytest.mark.parametrize("rows", variants.ROWS)
def test_variant_compiles_without_spills(format, mode, rows):
    assert_compiles_without_spills(variants.variant(FORMATS[format], mode, rows))
