"""The main loop keeps to its budget. An MI355X's memory gives each CU 13 bytes a cycle."""

import re

import pytest

from mixed_mla.backends import cdna4
from mixed_mla.formats import FORMATS

if not pytest.importorskip("triton").__version__.startswith(cdna4.RELEASE):
    pytest.skip(f"needs Triton {cdna4.RELEASE}x", allow_module_level=True)

import counts

from mixed_mla.backends.cdna4.shapes import SPAN

BYTES_PER_CYCLE, LDS_BYTES = 13, 160 << 10
MOST_INSTRUCTIONS = {"bf16": 34, "fp8": 22, "mxfp4": 14}  # a token, over a contiguous cache
# Looking up pages adds scalar instructions to MXFP4's short loop.
MOST_IN_PAGED_MXFP4 = {"pages of 64": 16, "other pages": 18}
CASES = [(format, "contiguous") for format in MOST_INSTRUCTIONS]
CASES += [("fp8", "pages of 64"), ("bf16", "other pages"), ("mxfp4", "pages of 64"), ("mxfp4", "other pages")]


@pytest.mark.parametrize(("format", "addressing"), CASES)
def test_the_main_loop_keeps_to_its_budget(format, addressing):
    own = counts.read(format, addressing)
    most = MOST_IN_PAGED_MXFP4.get(addressing) if format == "mxfp4" else None
    assert own.instructions <= (most or MOST_INSTRUCTIONS[format])
    assert own.matrix_cycles <= FORMATS[format].token_bytes / BYTES_PER_CYCLE
    assert len(own.matching("s_barrier")) == 2 * own.tiles
    assert not own.matching("scratch_|v_accvgpr|v_(read|write)lane")

    resident = own.variant.format.programs_per_cu
    assert resident * own.lds_bytes <= LDS_BYTES and own.fact("vgpr_count") <= 256
    assert own.bytes_in_flight == resident * own.variant.tokens * FORMATS[format].token_bytes >= 48 << 10
    copies = len(own.matching(r".*\blds$|global_load_lds")) // own.tiles
    waits = [int(count) for line in own.loop for count in re.findall(r"vmcnt\((\d+)\)", line)]
    assert waits and min(waits) >= copies, "a wait drains the tile that should stay on its way"

    assert not own.matching(r"ds_write\w*_b(8|16)")
    assert own.matching({"bf16": "ds_read_b64_tr_b16", "fp8": "ds_read_b64_tr_b8"}.get(format, ".*32x32x64"))
    assert bool(own.matching("v_mfma_scale_f32_16x16x128")) == (format != "bf16")

    # Every wave's partial has been stored before one lane tells the other programs.
    before = own.text[: own.text.index("global_atomic_add")]
    assert re.search(r"(?s)vmcnt\(0\).*s_barrier.*buffer_wbl2", before[before.rindex("buffer_store") :])


def test_what_it_lists_is_what_it_has():
    assert tuple(counts.READERS) == cdna4.SERVES.formats
    assert SPAN.value == cdna4.SPAN_TOKENS
