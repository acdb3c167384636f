"""`mixed-mla export`."""

import ast
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from leaderboard import task
from support import Target, assert_solves

from mixed_mla.cli import main

pytest.importorskip("triton")

every_kernel = pytest.mark.parametrize("options", [[], ["--backend", "cdna4"]], ids=["triton", "cdna4"])


@pytest.fixture
def export(tmp_path):
    def run(*options):
        assert main(["export", *options, "-o", str(tmp_path / "submission.py")]) == 0
        return tmp_path / "submission.py"

    return run


@contextmanager
def entry_point(path):
    """Loaded where mixed_mla cannot be imported. Without a GPU it runs in the interpreter, as on gfx950."""
    hidden = dict.fromkeys(name for name in sys.modules if name.startswith("mixed_mla"))
    with mock.patch.dict(sys.modules, hidden):
        names = {"__name__": __name__}
        exec(compile(path.read_text(), path, "exec"), names)
    if torch.cuda.is_available():
        yield lambda data: names["custom_kernel"](Target("triton", torch.device("cuda")).put(data))
    else:
        import interpreter

        names.update(load=interpreter.Card().load, describe=lambda _: ("gfx950", 4), range=interpreter.loop)
        names.update(of_first_lane=lambda x: x)
        yield names["custom_kernel"]


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_the_file_solves_the_task_on_its_own(export, format):
    with entry_point(export("--format", format)) as custom_kernel:
        for lengths, q_lens in ([200, 70], [1, 1]), ([9, 261], [1, 1]), ([70, 5], [2, 0]):
            data, problems = task(lengths, q_lens)
            assert_solves(problems[format], custom_kernel(data))


@every_kernel
def test_the_default_is_fp8_and_it_imports_only_torch_and_triton(export, options):
    text = export(*options).read_text()
    assert text.startswith("#!POPCORN leaderboard amd-mixed-mla\n") and '\nFORMAT = "fp8"' in text
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [node.names[0].name for node in nodes if isinstance(node, ast.Import)]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"torch", "triton"}


@every_kernel
def test_no_module_hides_a_name_of_another(export, options):
    names = Counter()
    for node in ast.parse(export(*options).read_text()).body:
        targets = [x for target in getattr(node, "targets", []) for x in ast.walk(target)]
        names.update([node.name] if hasattr(node, "name") else [x.id for x in targets if hasattr(x, "id")])
    assert names["custom_kernel"] == max(names.values()) == 1


@every_kernel
def test_the_file_and_the_command_say_where_the_kernel_has_run(export, capsys, options):
    head = export(*options).read_text()[:500]
    for text in head, capsys.readouterr().out:
        assert "on an emulator, and on no card" in text and ("H100" in text) == (not options)
    assert ("attend_cdna4" in export(*options).read_text()) == bool(options)


@pytest.mark.parametrize(("arch", "fp8"), [("gfx942", "fp8"), ("gfx950", "fp8_fnuz")])
def test_the_mi355x_file_refuses_other_cards_and_their_codes(export, arch, fp8):
    path, names = export("--backend", "cdna4"), {"__name__": __name__}
    exec(compile(path.read_text(), path, "exec"), names)
    names.update(describe=lambda _: (arch, 4))
    with pytest.raises(ValueError, match=f"has {arch}, .* and {fp8}"):
        names["custom_kernel"](task([9], [1], fp8)[0])


def test_inputs_that_it_cannot_read_are_refused(export):
    (q, kv_data, qo_indptr, kv_indptr, config), _ = task([9], [1])
    with entry_point(export()) as custom_kernel:
        with pytest.raises(ValueError, match=r"q is torch\.float32"):
            custom_kernel((q.float(), kv_data, qo_indptr, kv_indptr, config))
        with pytest.raises(ValueError, match=r"kv_indptr is torch\.int64"):
            custom_kernel((q, kv_data, qo_indptr, kv_indptr.long(), config))


@pytest.mark.parametrize(("columns", "message"), [(17, "18 or more"), (36, "each 32"), (40, "each 32")])
def test_mxfp4_scales_of_another_count_are_refused(export, columns, message):
    (q, kv_data, *rest), _ = task([9], [1])
    cache = kv_data["mxfp4"][0], torch.zeros(9, columns, dtype=torch.uint8)
    with entry_point(export("--format", "mxfp4")) as custom_kernel, pytest.raises(ValueError, match=message):
        custom_kernel((q, {"mxfp4": cache}, *rest))


def test_a_path_that_cannot_be_written_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "-o", str(tmp_path / "missing" / "submission.py")])
    assert "--output cannot write" in capsys.readouterr().err
