"""`compat.install`, where the original is absent, present, in use or broken."""

import importlib.util
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from support import assert_solves

from mixed_mla import compat
from mixed_mla.compat import aiter, flash_mla, flashinfer
from mixed_mla.testing import make_problem

WRAPPER = "BatchMLAPagedAttentionWrapper"


def functions(*names):
    return "".join(f"def {name}(*args, **kwargs): return 'their {name}'\n" for name in names)


# Packages that are laid out like the originals.
FILES = {
    "aiter/__init__.py": "from .ops.attention import *\nfrom . import mla",
    "aiter/mla.py": functions("mla_decode_fwd", "mla_prefill_fwd"),
    "aiter/ops/__init__.py": "",
    "aiter/ops/attention.py": functions("get_mla_metadata_v1", "get_mla_metadata_info_v1"),
    "aiter/ops/triton.py": functions("mla_decode_fwd"),  # another operation of the same name
    "flash_mla/__init__.py": "from .flash_mla_interface import *",
    "flash_mla/flash_mla_interface.py": "class FlashMLASchedMeta: tile_scheduler_metadata = None\n"
    "def get_mla_metadata(): return FlashMLASchedMeta(), None\n"
    + functions("flash_mla_with_kvcache", "flash_mla_sparse_fwd"),
    "flashinfer/__init__.py": f"from .mla import {WRAPPER}, {WRAPPER} as Alias\nfrom .norm import rmsnorm",
    "flashinfer/mla/__init__.py": "from ._core import *",
    "flashinfer/mla/_core.py": f"class {WRAPPER}: pass\nclass MLAPlanMetadata: pass\n" + functions("swa"),
    "flashinfer/norm.py": functions("rmsnorm"),
    "flashinfer/lazy.py": f"from .mla._core import {WRAPPER}\n" + functions("sample"),
}


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    def take():
        paths = [path for path in sys.modules if path.partition(".")[0] in compat.NAMES]
        return {path: sys.modules.pop(path) for path in paths}

    monkeypatch.setattr(aiter._plans, "notes_required", False)
    before = take()
    yield
    take()
    sys.modules.update(before)


@pytest.fixture
def present(tmp_path, monkeypatch):
    def write(files=FILES):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


@pytest.mark.parametrize(
    "path",
    [
        "aiter.mla.mla_decode_fwd",
        "aiter.get_mla_metadata_v1",
        "aiter.ops.attention.get_mla_metadata_info_v1",
        "aiter.jit.utils.chip_info.get_gfx",
        "aiter.utility.fp4_utils.dynamic_mxfp4_quant",
        "flash_mla.flash_mla_with_kvcache_fp8",
        "flash_mla.flash_mla_interface.FlashMLASchedMeta",
        f"flashinfer.{WRAPPER}",
        "flashinfer.mla.MLAPlanMetadata",
    ],
)
def test_ours_stands_in_for_an_absent_package(path):
    name = path.partition(".")[0]
    sys.modules[name] = None  # absent, whatever is installed
    compat.install(name)
    compat.install(name)
    assert find(path) is find(f"mixed_mla.compat.{path}")


def test_importing_an_interface_does_not_install_it():
    program = """
import sys
from mixed_mla.compat import NAMES, aiter, flash_mla, flashinfer
assert not sys.modules.keys() & set(NAMES)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("ours", "replaced", "kept"),
    [
        (
            aiter.mla.mla_decode_fwd,
            ["aiter.mla.mla_decode_fwd"],
            [
                "aiter.mla.mla_prefill_fwd",
                "aiter.ops.triton.mla_decode_fwd",
                "aiter.get_mla_metadata_v1",
                "aiter.get_mla_metadata_info_v1",
            ],
        ),
        (
            flash_mla.flash_mla_with_kvcache,
            ["flash_mla.flash_mla_with_kvcache", "flash_mla.flash_mla_interface.flash_mla_with_kvcache"],
            ["flash_mla.flash_mla_sparse_fwd", "flash_mla.flash_mla_interface.flash_mla_sparse_fwd"],
        ),
        (
            flashinfer.BatchMLAPagedAttentionWrapper,
            ["flashinfer.Alias", *(f"flashinfer{m}.{WRAPPER}" for m in ("", ".mla", ".mla._core", ".lazy"))],
            ["flashinfer.rmsnorm", "flashinfer.mla.swa", "flashinfer.lazy.sample"],
        ),
    ],
    ids=compat.NAMES,
)
def test_only_the_decode_of_a_present_package_is_replaced(present, late, ours, replaced, kept):
    present()
    name = replaced[0].partition(".")[0]
    if late:
        import_module(name)
    compat.install(name)
    compat.install(name)
    assert [find(path) for path in replaced] == [ours] * len(replaced)
    assert [find(path)() for path in kept] == [f"their {path.rpartition('.')[2]}" for path in kept]


@pytest.mark.parametrize("late", [False, True])
def test_flash_mlas_metadata_stays_its_own_where_its_decode_may_be_held(present, late):
    present()
    if late:
        import_module("flash_mla")
    compat.install("flash_mla")
    module, problem = import_module("flash_mla"), make_problem("bf16", [9], layout="paged", q_len=1)
    plan = module.get_mla_metadata()
    assert type(plan[0]) is module.FlashMLASchedMeta
    assert isinstance(plan[0], flash_mla.FlashMLASchedMeta) != late
    out, _ = module.flash_mla_with_kvcache(
        problem.q, problem.cache.data[:, :, None], *problem.layout.tensors[1:], 512, *plan
    )
    assert_solves(problem, out)


def aiter_decode(get_mla_metadata_v1, **options):
    problem = make_problem("bf16", [9], layout="page_list", q_len=[1], page_size=1)
    indptr, pages, last = problem.layout.tensors
    out, buffers = torch.empty(1, 16, 512, dtype=torch.bfloat16), [torch.empty(2) for _ in range(6)]
    said = get_mla_metadata_v1(problem.q_indptr, indptr, last, 16, 1, True, *buffers, **options)
    assert said == "their get_mla_metadata_v1"
    find("aiter.mla.mla_decode_fwd")(
        problem.q, problem.cache.data[:, :, None], out, problem.q_indptr, indptr, pages, last, 1,
        work_meta_data=buffers[0],
    )  # fmt: skip
    assert_solves(problem, out)


@pytest.mark.parametrize("name", ["topk", "is_cp_round_robin", "mla_version", "of_a_later_release"])
@pytest.mark.parametrize("module", ["aiter", "aiter.ops.attention"])
def test_our_decode_hears_of_the_options_in_aiters_own_metadata(present, module, name):
    present()
    compat.install("aiter")
    plan = find(f"{module}.get_mla_metadata_v1")
    aiter_decode(plan, dtype_q=torch.bfloat16)
    with pytest.raises(NotImplementedError, match=name):
        aiter_decode(plan, **{name: 1})


def test_metadata_from_a_function_that_was_taken_before_install_is_refused(present):
    present()
    held = find("aiter.get_mla_metadata_v1")
    compat.install("aiter")
    aiter_decode(find("aiter.get_mla_metadata_v1"))
    with pytest.raises(RuntimeError, match="work_meta_data"):
        aiter_decode(held, topk=4)


def test_a_placeholder_for_the_decode_is_replaced_under_that_name_alone(present):
    present({"flash_mla.py": functions("absent") + "flash_mla_with_kvcache = flash_mla_sparse_fwd = absent"})
    compat.install("flash_mla")
    assert find("flash_mla.flash_mla_with_kvcache") is flash_mla.flash_mla_with_kvcache
    assert find("flash_mla.flash_mla_sparse_fwd")() == "their absent"


def test_a_release_with_no_mla_decode_gains_ours(present):
    present({"flashinfer/__init__.py": functions("rmsnorm")})
    compat.install("flashinfer")
    assert find(f"flashinfer.mla.{WRAPPER}") is find(f"flashinfer.{WRAPPER}") is getattr(flashinfer, WRAPPER)
    assert find("flashinfer.rmsnorm")() == "their rmsnorm"


def test_ours_stands_in_with_a_warning_for_a_package_that_cannot_be_imported(present):
    present(FILES | {"aiter/__init__.py": "from . import mla\nraise OSError('no AMD card')"})
    with pytest.warns(RuntimeWarning, match="no AMD card"):
        compat.install("aiter")
    assert (import_module("aiter"), import_module("aiter.mla")) == (aiter, aiter.mla)


def test_an_unknown_name_and_a_stranger_under_a_known_one_are_refused():
    with pytest.raises(ValueError, match="name is 'triton'"):
        compat.install("triton")
    sys.modules["aiter"] = torch
    with pytest.raises(RuntimeError, match="already imported"):
        compat.install("aiter")


def test_the_real_flashinfer_keeps_all_but_its_mla_wrapper():
    if importlib.util.find_spec("flashinfer") is None:
        pytest.skip("needs FlashInfer")
    program = """
import sys, torch
from mixed_mla import compat
from mixed_mla.compat.flashinfer import BatchMLAPagedAttentionWrapper as ours
from mixed_mla.testing import TOLERANCE, make_problem

compat.install("flashinfer")
import flashinfer
from flashinfer.mla import MLAPlanMetadata

modules = [module for path, module in sys.modules.items() if path.startswith("flashinfer")]
assert {vars(module).get("BatchMLAPagedAttentionWrapper", ours) for module in modules} == {ours}
kept = flashinfer.sampling.top_k_sampling_from_probs, flashinfer.norm.rmsnorm, MLAPlanMetadata
kept += flashinfer.BatchPrefillWithRaggedKVCacheWrapper, flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla
assert all(thing.__module__.startswith("flashinfer.") for thing in kept)

problem = make_problem("bf16", [70, 9], layout="paged", q_len=[1, 2])
wrapper = flashinfer.BatchMLAPagedAttentionWrapper(torch.empty(1))
wrapper.plan(
    metadata=MLAPlanMetadata.dense(problem.q_indptr, *problem.layout.tensors[1:]),
    num_heads=16, head_dim_ckv=512, head_dim_kpe=64, page_size=64, causal=True,
    sm_scale=problem.softmax_scale, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
)
assert problem.error(wrapper.run(query=problem.q, kv_cache=problem.cache.data)) < TOLERANCE
"""
    subprocess.run([sys.executable, "-c", program], check=True)
