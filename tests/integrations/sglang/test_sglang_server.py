"""`sglang.launch_server` with our flag, as a user starts it, and over two ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch

GPUS = torch.cuda.device_count()
LENGTHS, ANSWER, SECONDS = [1, 2, 33, 130], 12, 900
MOST_ERROR = 0.01  # nats, in fp16: about three times what rounding costs
MOST_INT6_ERROR = 0.15  # as for fp8 in vLLM's tests
COMMON = (
    "--attention-backend mixed_mla --skip-tokenizer-init --skip-server-warmup --host 127.0.0.1 --dtype half"
)
SMALL = "--context-length 256 --max-total-tokens 2048 --max-running-requests 8 --mem-fraction-static 0.95"
NO_GRAPHS = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
DEVICE = "--cuda-graph-bs-decode 2 4" if GPUS else f"--device cpu {NO_GRAPHS}"


@contextmanager
def server(environment, folder, flags, scratch):
    """Gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"{COMMON} {SMALL} {DEVICE} {flags} --port {port} --nccl-port {port + 1}".split()
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder, *flags]
    environment = environment | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store"}
    if "--tp-size" in flags:
        environment["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # or each rank on a CPU wants a NUMA node
    with (log := scratch / "log").open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)

    def post(body):
        headers = {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{port}/generate", json.dumps(body).encode(), headers)
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=SECONDS))

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        deadline = time.monotonic() + SECONDS
        while "Uvicorn running" not in (text := log.read_text()) or not listens():
            assert process.poll() is None and time.monotonic() < deadline, text[-5000:]
            time.sleep(0.5)
        assert "decode_backend=mixed_mla" in text and "out of the cache's budget" in text
        yield post
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", id="alone"),
        pytest.param("--kv-cache-dtype int6", id="int6"),
        pytest.param("--tp-size 2", id="tensor"),
        pytest.param("--tp-size 2 --dcp-size 2 --page-size 16", id="context"),
        pytest.param("--tp-size 2 --dp-size 2 --enable-dp-attention", id="data"),
    ],
)
def test_the_server_answers_as_transformers_does(engines, sglang_environment, tiny_model, tmp_path, flags):
    if "--tp-size" in flags and GPUS == 1:
        pytest.skip("needs two GPUs, or none")
    if later := version("sglang") != "0.5.17":
        flags = flags.replace("--dp-size 2 --enable-dp-attention", "--attn-dp-size 2")
    heads = 6
    if "--dcp-size" in flags:  # the default prefill does not read a sharded cache in every release
        flags += f" --prefill-attention-backend {'flashinfer' if GPUS else 'triton'}"
        heads = 2 if later and not GPUS else 6  # there, SGLang's Triton prefill mixes up a rank's heads
    judge, prompt, (_, folder) = engines("judge"), engines("workload").prompt, tiny_model(heads)
    prompts = [prompt(seed, length) for seed, length in enumerate(LENGTHS)]
    greedy = {"temperature": 0, "max_new_tokens": ANSWER, "ignore_eos": True}
    with server(sglang_environment, folder, flags, tmp_path) as post:
        replies = post(
            {"input_ids": prompts, "sampling_params": greedy, "return_logprob": True, "top_logprobs_num": 5}
        )
    records = []
    for given, reply in zip(prompts, replies, strict=True):
        top = [
            [(token, value) for value, token, _ in step] for step in reply["meta_info"]["output_top_logprobs"]
        ]
        records.append({"prompt": given, "answer": reply["output_ids"], "top": top})
    verdict = judge.verdict(judge.load(folder), records)
    assert verdict["count"] == len(LENGTHS) * ANSWER * 5
    assert verdict["worst_request"] < (MOST_INT6_ERROR if "int6" in flags else MOST_ERROR)
