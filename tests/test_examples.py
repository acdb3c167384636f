"""The examples run, and so does the README's."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_lse_close

from mixed_mla import reference

ROOT = Path(__file__).parent.parent


def assert_equals_the_reference(names):
    """Returns the reference's LSE."""
    out, lse = reference.decode(names["q"], names["cache"], names["layout"], softmax_scale=0.135)
    assert_close(names["out"], out.cpu())
    return lse.cpu()


def test_the_readme_example():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert_equals_the_reference(names)


def test_the_manual_s_example(capsys):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "usage.md").read_text(), re.DOTALL)[1], names)
    assert_lse_close(names["lse"], assert_equals_the_reference(names))
    assert " runs: " in capsys.readouterr().out


def test_paged_decode_loop(capsys):
    runpy.run_path(str(ROOT / "examples" / "paged_decode_loop.py"))
    assert "lengths [305, 22, 5, 131]" in capsys.readouterr().out


def test_paged_window(capsys):
    runpy.run_path(str(ROOT / "examples" / "paged_window.py"))
    assert "near [132, 23, 6, 132], far [174, 0, 0, 4]" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [2, *([1] if torch.cuda.is_available() else [])])
def test_context_parallel(ranks):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(ranks), ROOT / "examples" / "context_parallel.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} of {ranks}" in done.stdout for rank in range(ranks))
