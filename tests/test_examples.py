"""The examples run, and so does the README's."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


def test_the_readme_example():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert names["out"].shape == (2, 16, 512) and names["out"].isfinite().all()


def test_the_manual_s_example(capsys):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "usage.md").read_text(), re.DOTALL)[1], names)
    assert names["lse"].shape == (1, 2, 128) and names["lse"].isfinite().all()
    assert " runs: " in capsys.readouterr().out


def test_paged_decode_loop(capsys):
    runpy.run_path(str(ROOT / "examples" / "paged_decode_loop.py"))
    assert "lengths [305, 22, 5, 131]" in capsys.readouterr().out


def test_generate(capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", ["generate.py"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"))
    assert capsys.readouterr().out.count(",") == 20 + 16 - 1


@pytest.mark.parametrize("ranks", [2, *([1] if torch.cuda.is_available() else [])])
def test_context_parallel(ranks):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(ranks), ROOT / "examples" / "context_parallel.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} of {ranks}" in done.stdout for rank in range(ranks))
