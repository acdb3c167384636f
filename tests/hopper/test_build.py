"""Every kernel compiles with no GPU at hand, and keeps its values in registers."""

import re

import pytest

from mixed_mla.backends.hopper import jit, variants
from mixed_mla.bench import floor

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("variant", [*variants.every_variant(), *floor.VARIANTS], ids=str)
def test_variant_compiles_without_spills(variant):
    cubin, report = jit.compile_variant(variant)
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}, report
    assert "Potential Performance Loss" not in report  # such as wgmma made serial, or setmaxnreg ignored


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The variants compiled so far, with an empty disk cache."""
    monkeypatch.setenv("MIXED_MLA_CACHE_DIR", str(tmp_path / "kernels"))
    done, compile_variant = [], jit.compile_variant
    monkeypatch.setattr(jit, "compile_variant", lambda v: done.append(v) or compile_variant(v))
    return done


def test_a_cubin_is_compiled_once(compilations):
    first, other = floor.VARIANTS
    assert jit.cubin(first) == jit.cubin(first) != jit.cubin(other)
    assert compilations == [first, other]
    assert len(list(jit.cache_directory().iterdir())) == 2  # and no draft


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-9], lambda x: x[:99] + b"!!" + x[101:]])
def test_a_damaged_file_is_replaced(compilations, damage):
    good = jit.cubin(variants.MERGE)
    (path,) = jit.cache_directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert jit.cubin(variants.MERGE) == jit.cubin(variants.MERGE) == good
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_survived(compilations):
    jit.cache_directory().touch()  # a file in the folder's place stops root too, unlike permissions
    assert jit.cubin(variants.MERGE).startswith(b"\x7fELF")


def test_a_changed_source_is_compiled_anew(compilations, monkeypatch):
    jit.cubin(variants.MERGE)
    sources = {**jit._sources(), "base.cuh": jit._sources()["base.cuh"] + b"\n"}
    monkeypatch.setattr(jit, "_sources", lambda: sources)
    jit.cubin(variants.MERGE)
    assert len(compilations) == 2


def test_a_failed_compilation_names_the_variant_and_the_cause():
    with pytest.raises(RuntimeError, match=r"(?s)read_floor -DLOAD=nonsense.*undefined"):
        jit.compile_variant(jit.Variant("read_floor", (("LOAD", "nonsense"),)))
