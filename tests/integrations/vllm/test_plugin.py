"""The entry point, and the flag on the command line."""

import json
import socket
import subprocess
import sys
import time
from importlib import import_module
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch


def python(source, environment=None):
    subprocess.run([sys.executable, "-c", source], env=environment, check=True, timeout=600)


def test_importing_imports_no_engine():
    python("import sys, mixed_mla.integrations.vllm; assert 'vllm' not in sys.modules")


def test_loading_the_plug_in_only_adds_a_name_and_an_untested_release_is_refused(environment):
    source = """
import sys, pytest, vllm
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends

vllm.__version__, before = "0.25.1", [*backends]
load_general_plugins()
assert [*backends] == [*before, backends.MIXED_MLA] and not backends.CUSTOM.is_overridden()
assert not [name for name in sys.modules if name.startswith("mixed_mla.integrations.vllm.")]
with pytest.raises(RuntimeError, match="tested with vLLM 0.26.*this is 0.25.1.*leave out"):
    backends.MIXED_MLA.get_class()
"""
    python(source, environment)


def test_no_back_end_of_vllms_takes_our_caches(environment, release):
    if release == "0.26":
        pytest.skip("vLLM 0.26 takes no new type of cache")
    source = """
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends

theirs, asked = [x for x in backends if "MLA" in x.name], 0
load_general_plugins()
for backend in theirs:
    try:
        found = backend.get_class()
    except ImportError:  # of another vendor's library
        continue
    assert not any(map(found.supports_kv_cache_dtype, ["int6", "mxfp4_rotated"])), backend
    asked += 1
assert asked > 3
"""
    python(source, environment)


def test_the_flag_selects_us_in_vllm_serve(environment, release, benchmarks, tmp_path):
    """Its engine and its worker are spawned, so the names must come through a pickle."""
    folder = import_module("model").Model(4, layers=2, hidden=128, inner=128).write(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--attention-backend MIXED_MLA --host 127.0.0.1 --port {port} --skip-tokenizer-init --enforce-eager"
    )
    flags += " --kv-cache-dtype int6" * (release != "0.26")
    sizes = (
        "--max-model-len 128 --max-num-seqs 2 --max-num-batched-tokens 128 --kv-cache-memory-bytes 2000000"
    )
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        *f"{flags} {sizes}".split(),
    ]
    prompt, log = list(range(5, 40)), tmp_path / "log"
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    address, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            request = Request(address, json.dumps(body).encode(), headers)
            answer = json.load(build_opener(ProxyHandler({})).open(request, timeout=600))["choices"][0][
                "token_ids"
            ]
        finally:
            server.terminate()
    assert "mixed-mla serves MLA decode" in log.read_text()
    with torch.no_grad():
        logits = (
            import_module("judge").load(folder).cpu()(torch.tensor([prompt + answer[:-1]])).logits[0, -6:]
        )
    assert (logits.amax(1) - logits[range(6), answer]).max() < 0.1  # the likeliest, but for rounding
