"""The small kernels compile for any card, and cubins are kept on disk."""

import re

import pytest
from support import assert_compiles_without_spills, every_format

from mixed_mla.backends.cuda import codec, jit
from mixed_mla.backends.hopper import variants
from mixed_mla.bench import floor
from mixed_mla.formats import FORMATS

pytest.importorskip("cuda.bindings.nvrtc")

MERGE = codec.merge_variant("sm_90")
every_arch = pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])


@every_arch
@every_format
@pytest.mark.parametrize("kernel", ["append", "gather"])
def test_a_formats_codec_compiles(kernel, format, arch):
    assert_compiles_without_spills(codec.variant(kernel, FORMATS[format], arch))


@every_arch
@pytest.mark.parametrize("variant", [MERGE, *floor.VARIANTS], ids=str)
def test_the_other_kernels_compile(variant, arch):
    assert_compiles_without_spills(variant._replace(arch=arch))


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
    good = jit.cubin(MERGE)
    (path,) = jit.cache_directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert jit.cubin(MERGE) == jit.cubin(MERGE) == good
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_survived(compilations):
    jit.cache_directory().touch()  # a file in the folder's place stops root too, unlike permissions
    assert jit.cubin(MERGE).startswith(b"\x7fELF")


def test_a_changed_source_is_compiled_anew(compilations, monkeypatch):
    jit.cubin(MERGE)
    sources = dict(jit.sources_of(jit.SOURCES))
    sources["base.cuh"] += b"\n"
    monkeypatch.setattr(jit, "sources_of", lambda _: sources)
    jit.cubin(MERGE)
    assert len(compilations) == 2


def test_a_kernel_that_the_compiler_slowed_warns_and_is_not_kept(compilations, monkeypatch):
    sources = dict(jit.sources_of(variants.SOURCES))
    sources["roles.cuh"] = re.sub(
        rb"return \{\d+, \d+, \d+\}", b"return {56, 136, 160}", sources["roles.cuh"]
    )
    monkeypatch.setattr(jit, "sources_of", lambda _: sources)
    with pytest.warns(RuntimeWarning, match=r"(?s)slow kernel of decode.*mxfp4.*serialized"):
        assert jit.cubin(variants.variant(FORMATS["mxfp4"], "pages", 64)).startswith(b"\x7fELF")
    assert not jit.cache_directory().exists()


def test_a_failed_compilation_names_the_variant_and_the_cause():
    with pytest.raises(RuntimeError, match=r"(?s)read_floor -DLOAD=nonsense.*undefined"):
        jit.compile_variant(floor.VARIANTS[0]._replace(defines=(("LOAD", "nonsense"),)))
