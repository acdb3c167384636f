"""Starts real SGLang: on a GPU if there is one, and otherwise with `on_cpu`."""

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
import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ENGINES = ROOT / "benchmarks" / "engines"
ON_CPU = {
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",  # SGLang compiles helpers of its own, for minutes
    "OMP_NUM_THREADS": "1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # with no NCCL to load, its ranks talk over Gloo
}
YARN = {
    "type": "yarn",
    "factor": 4,
    "original_max_position_embeddings": 4096,
    "mscale": 1,
    "mscale_all_dim": 1,
}


@pytest.fixture(scope="session")
def engines():
    """Imports a module of the benchmark."""
    if not any(distributions(name="sglang")):  # not by import: this folder's name would pass for the package
        pytest.skip("needs SGLang: pip install sglang==0.5.17")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ENGINES)
        yield import_module


@pytest.fixture(scope="session")
def sglang_environment(engines, tmp_path_factory):
    """For a process that has our plug-in, as pyproject.toml declares it."""
    site, group, gpu = tmp_path_factory.mktemp("site"), "sglang.srt.plugins", torch.cuda.is_available()
    plugins = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    plugins |= {} if gpu else {"on_cpu": "on_cpu:prepare"}
    (info := site / "plug_ins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug-ins\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, plugins.items())]))
    paths = [site, HERE, ENGINES, *filter(None, [os.environ.get("PYTHONPATH")])]
    own = engines("sglang_engine").LOCAL | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return os.environ | own | ({} if gpu else ON_CPU)


@pytest.fixture(scope="session")
def tiny_model(engines, tmp_path_factory):
    """Gives its description and folder. It has YaRN, as real ones do and as SGLang needs on a CPU."""

    def write(heads=4, widths=(512, 64), **config):
        least = {"layers": 2, "hidden": 512, "inner": 256}  # for SGLang's MTP
        model = engines("model").Model(heads, **least, latent=widths[0], rotary=widths[1])
        folder = model.write(tmp_path_factory.mktemp("model"))
        (folder / "config.json").write_text(json.dumps(model.config() | {"rope_scaling": YARN} | config))
        if config.get("num_nextn_predict_layers") == 0:  # another family's loader takes no spare weights
            own = {name: x for name, x in model.weights().items() if f".{model.layers}." not in name}
            engines("model").save_file(own, folder / "model.safetensors", {"format": "pt"})
        return model, folder

    return write


@pytest.fixture(scope="session")
def in_sglang(sglang_environment, tmp_path_factory):
    """Calls a function of `jobs.py` in a fresh process. A refusal is raised again here."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, HERE / "jobs.py"], env=sglang_environment, **pipes) as parent:

        def call(name, *arguments, **options):
            (job := tmp_path_factory.mktemp("job") / "job").write_bytes(
                pickle.dumps((name, arguments, options))
            )
            print(job, file=parent.stdin)
            assert parent.stdout.readline() == "0\n", job.with_suffix(".log").read_text()[-5000:]
            if isinstance(result := pickle.loads(job.read_bytes()), ValueError):
                raise result
            return result

        yield call
