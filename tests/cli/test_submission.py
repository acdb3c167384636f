"""`mixed-mla bench --submission`, on files that are right, wrong and broken."""

import json
import os
import subprocess
import sys

import pytest

from mixed_mla.cli import main

RIGHT = """
import os, torch
from task import input_t, output_t
from aiter import dtypes
from aiter.mla import mla_decode_fwd

os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

def custom_kernel(data: input_t) -> output_t:
    q, kv_data, qo_indptr, kv_indptr, config = data
    if config["batch_size"] == 3:
        raise KeyError("no plan")
    if config["batch_size"] == 5:
        os._exit(7)
    values, scale = kv_data["fp8"]
    out, slots = q.new_empty(len(q), 16, 512), torch.arange(len(values), device=q.device)
    if config["batch_size"] == 2:
        slots[100] = 101
    q_scale = (q.abs().amax() / 448).float()
    q = (q / q_scale.bfloat16()).clamp(-448, 448).to(dtypes.fp8)
    mla_decode_fwd(q, values[:, None], out, qo_indptr, kv_indptr, slots, None, 1,
                   q_scale=q_scale, kv_scale=scale)
    return out
"""
PLAIN = """
def custom_kernel(data):
    q, kv_data, _, _, config = data
    keys = kv_data["bf16"].view(len(q), -1, 576).float()
    if len(q) == 3:
        from utils import missing
    return ((q.float() @ keys.mT * config["sm_scale"]).softmax(-1) @ keys[..., :512]).bfloat16()
"""


@pytest.fixture
def bench(tmp_path, capsys):
    def run(text, *shapes):
        (tmp_path / "entry.py").write_text(text)
        files = "--submission", str(tmp_path / "entry.py"), "--json", str(tmp_path / "report.json")
        status = main(["bench", *files, "--shapes", *shapes])
        return status, capsys.readouterr().out, json.loads((tmp_path / "report.json").read_text())["results"]

    return run


def test_a_right_file_is_judged_against_the_query_that_it_sends(bench):
    status, text, (result,) = bench(RIGHT, "1x70")
    assert status == 0 and "all count" in text and "geometric mean" in text
    assert (result["cache"], result["query"], result["accepted"], result["right"]) == (
        "fp8",
        "fp8",
        True,
        True,
    )
    assert result["error"] < 5e-3 and result["time_us"] > 0 and result["ours_us"] > 0


def test_a_lost_token_an_exception_and_a_crash_are_each_reported(bench):
    status, text, (lossy, raised, crashed, after) = bench(RIGHT, "2x300", "3x9", "5x9", "1x9")
    assert status == 1 and "1 LOST" in text
    assert (lossy["accepted"], lossy["lost_tokens"], lossy["right"]) == (True, 1, False)
    assert raised["failure"] == "KeyError (line 12): 'no plan'"
    assert "status 7" in crashed["failure"] and after["failure"]


def test_the_files_beside_it_can_be_imported_and_an_error_in_one_is_located(bench, tmp_path):
    beside = {
        "task.py": "class TestSpec: ...",
        "utils.py": "",
        "reference.py": PLAIN,
        "submission.py": "from reference import custom_kernel",
    }
    for name, text in beside.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "aiter").mkdir()  # a bare folder is not the package
    entry = "from task import TestSpec\nfrom aiter import dtypes\nfrom submission import custom_kernel"
    _, _, (right, raised) = bench(entry, "1x20", "3x9")
    assert right["right"], right
    assert raised["failure"].startswith("ImportError (reference.py, line 6): cannot import name 'missing'")


def test_a_file_that_prints_is_judged_and_its_json_kept_with_no_reader_and_only_ascii(tmp_path):
    noise = "import sys\nfor file in sys.stdout, sys.stderr: print('\\u2713' * 9999, file=file)\n"
    (tmp_path / "entry.py").write_text(noise + PLAIN)
    reader, writer = os.pipe()
    os.close(reader)
    words = ["bench", "--shapes", "1x20", "--submission", "entry.py", "--json", "report.json"]
    with open(writer, "wb") as pipe:
        status = subprocess.call(
            [sys.executable, "-m", "mixed_mla", *words],
            cwd=tmp_path,
            env=os.environ | {"PYTHONIOENCODING": "ascii"},
            stdout=pipe,
            stderr=pipe,
        )
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (status, result["failure"], result["right"]) == (0, None, True)


def test_json_cannot_go_onto_the_submission(command, tmp_path):
    entry, link = tmp_path / "entry.py", tmp_path / "report.json"
    entry.write_text(PLAIN)
    link.symlink_to(entry)
    status, _, error = command("bench", "--submission", entry, "--json", link)
    assert (status, entry.read_text()) == (2, PLAIN)
    assert "--json and --submission both name" in error


@pytest.mark.parametrize("options", [["--suite", "serving"], ["--formats", "fp8"], []])
def test_options_that_do_not_apply_and_a_missing_file_are_refused(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--submission", __file__ if options else "missing.py", *options])
    assert "--submission" in capsys.readouterr().err
