"""No command loses a file that was there before it."""

import hashlib
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mixed_mla.cli import export

BENCH = "bench", "--shapes", "1x9", "--formats", "bf16"
WRITERS = {
    "submission.py": ("export", "-o"),
    "report.json": (*BENCH, "--json"),
    "plot.png": (*BENCH, "--plot"),
    "plot.SVG": (*BENCH, "--plot"),
    "plot.pdf": (*BENCH, "--plot"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path, no_gpu):
    monkeypatch.chdir(tmp_path)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_export_spares_anothers_file_unless_it_is_forced(command):
    Path("submission.py").write_text("mine")
    status, _, error = command("export")
    assert (status, contents()) == (2, {"submission.py": b"mine"})
    assert "submission.py" in error and "--force" in error
    assert command("export", "--force")[0] == 0
    assert b"def custom_kernel" in contents()["submission.py"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_second_run_replaces_the_firsts_file_and_leaves_no_draft(command, name):
    assert command(*WRITERS[name], name)[0] == 0
    os.utime(name, (0, 0))
    assert command(*WRITERS[name], name)[0] == 0
    assert list(contents()) == [name]
    assert Path(name).stat().st_mtime > 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('FORMAT = "fp8"', 'FORMAT = "bf16"'),
        lambda text: text.replace("MI355X", "MI300X", 1),
        lambda text: "import os\n" + text,
        lambda text: text + "FORMAT = 'bf16'\n",
        lambda text: text.rpartition("\n\n#")[0] + "# mine\n",
    ],
)
def test_an_edited_export_is_spared(command, edit):
    command("export")
    Path("submission.py").write_text(edit(Path("submission.py").read_text()))
    before = contents()
    assert (command("export")[0], contents()) == (2, before)


def test_an_export_of_another_format_or_version_is_replaced(command, monkeypatch):
    Path("submission.py").write_bytes(b"from before the seal")
    monkeypatch.setattr(export, "UNSEALED", {hashlib.sha256(b"from before the seal").hexdigest()})
    for version, format in ("0.0.1", "mxfp4"), ("9.0.0", "bf16"):
        monkeypatch.setattr(export, "__version__", version)
        assert command("export", "--format", format)[0] == 0
        text = Path("submission.py").read_text()
        assert f"mixed-mla {version}" in text and f'\nFORMAT = "{format}"' in text


@pytest.mark.parametrize("name", ["submission.py", "report.json", "plot.png"])
def test_a_write_that_fails_halfway_leaves_the_earlier_file_and_still_shows_the_results(command, name):
    command(*WRITERS[name], name)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status, out, error = command(*WRITERS[name], name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, contents()) == (2, before)
    assert f"cannot write {name}" in error
    assert ("geometric mean" in out) == (name != "submission.py")


def test_a_link_and_a_files_mode_are_kept(command):
    Path("real.py").touch(0o600)
    Path("submission.py").symlink_to("real.py")
    assert command("export")[0] == 0
    assert Path("submission.py").is_symlink() and "custom_kernel" in Path("real.py").read_text()
    assert Path("real.py").stat().st_mode & 0o777 == 0o600


def test_json_can_go_into_a_named_pipe(command):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_text)
        assert command(*BENCH, "--json", "pipe")[0] == 0
    assert json.loads(read.result())["suite"] == "leaderboard"
