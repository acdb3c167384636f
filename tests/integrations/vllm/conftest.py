"""Starts real vLLM, on `cpu_platform`."""

import json
import os
import pickle
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ENGINES = ROOT / "benchmarks" / "engines"
LENGTHS = (
    [1, 15, 64, 200, 300],
    [4, 40, 66, 230, 330],
)  # of two rounds of prompts; the second extends the first


@pytest.fixture(scope="session")
def release():
    # Not by import: this folder's name would pass for the package.
    if (found := next(iter(distributions(name="vllm")), None)) is None:
        pytest.skip("needs vLLM: pip install vllm==0.26.0")
    return ".".join(found.version.split(".")[:2])


@pytest.fixture(scope="session")
def environment(release, tmp_path_factory):
    """For a process that has our plug-in, as pyproject.toml declares it, and the platform."""
    site = tmp_path_factory.mktemp("site")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    groups = declared | {"vllm.platform_plugins": {"torch_only": "cpu_choice:platform"}}
    lines = [f"[{group}]\n{name} = {path}\n" for group, own in groups.items() for name, path in own.items()]
    (info := site / "plug_ins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug-ins\nVersion: 0\n")
    (info / "entry_points.txt").write_text("".join(lines))
    (site / "cpu_choice.py").write_text("def platform():\n    return 'cpu_platform.Platform'\n")
    paths = [site, HERE, ENGINES, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",  # for the model runner's own kernels
        "TORCHDYNAMO_DISABLE": "1",  # the sampler's compilation would take a minute
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(site / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture(scope="session")
def server(environment):
    command, pipes = (
        [sys.executable, HERE / "serve.py"],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes) as process:
        yield process


@pytest.fixture
def benchmarks(monkeypatch):
    """Lets a test import the benchmark's model and judge."""
    monkeypatch.syspath_prepend(ENGINES)


@pytest.fixture
def start(server, benchmarks, tmp_path):
    """Starts vLLM with our flag over a tiny model. Returns its folder, and what `serve.py` found."""
    engine, model = import_module("engine"), import_module("model")

    def run(cache, *, heads=4, drafts=0, topk=0, widths=(512, 64), slots=2048, lengths=LENGTHS, **changes):
        shape = model.Model(
            heads, layers=2, hidden=128, inner=128, topk=topk, latent=widths[0], rotary=widths[1]
        )
        setup = engine.Setup("vllm", shape, engine.OURS, cache, 384, slots, drafts)
        changes = {"enforce_eager": True, "max_num_seqs": 4, "max_num_batched_tokens": 160} | changes
        (job := tmp_path / "job").write_bytes(
            pickle.dumps((setup, folder := shape.write(tmp_path), lengths, changes))
        )
        print(job, file=server.stdin)
        assert server.stdout.readline() == "0\n"
        return folder, json.loads(job.read_text())

    return run
