"""Streams, threads, other work on the card, and torch's global modes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from threading import Barrier

import pytest
import torch
from support import assert_same_bits, assert_solves, every_format, ints

import mixed_mla as mla
from mixed_mla.backends.streams import PER_THREAD
from mixed_mla.testing import make_problem

PATIENCE = 120  # seconds, after which work that takes milliseconds has hung


def finish(*streams):
    deadline = time.monotonic() + PATIENCE
    while not all(stream.query() for stream in streams):
        assert time.monotonic() < deadline, "the device hangs"
        time.sleep(0.001)


def assert_all_solve(problem, outs):
    outs = torch.stack(outs).cpu()
    assert_solves(problem, outs[0])
    assert_same_bits(outs, outs[:1].expand_as(outs))


def test_decode_runs_on_the_current_stream(gpu):
    problem = make_problem("bf16", [900, 5])
    placed, q = gpu.put((replace(problem, q=torch.zeros_like(problem.q)), problem.q))
    placed.decode(backend=gpu.backend)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # on any other stream, decode would overtake the copy
        placed.q.copy_(q)
        out = placed.decode(backend=gpu.backend)
    finish(stream)
    assert_solves(problem, out)


@every_format
def test_several_streams_decode_at_once(gpu, format):
    problems = [
        make_problem(format, [1200, 70], heads=heads, seed=n) for n, heads in enumerate([16, 16, 128])
    ]
    placed, streams = gpu.put(problems), [torch.cuda.Stream(priority=p) for p in (0, -1, 0)]
    for problem in placed:
        problem.decode(backend=gpu.backend)
    torch.cuda.synchronize()
    outs = [[] for _ in problems]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # calls pile up behind it, and then run side by side
    for _ in range(10):
        for problem, stream, kept in zip(placed, streams, outs, strict=True):
            with torch.cuda.stream(stream):
                kept.append(problem.decode(backend=gpu.backend))
    finish(*streams)
    for problem, kept in zip(problems, outs, strict=True):
        assert_all_solve(problem, kept)


@pytest.mark.parametrize("neighbour", ["one_slow_block", "many_blocks", "a_long_decode"])
def test_decode_finishes_beside_long_work_on_another_stream(gpu, neighbour):
    problem = make_problem("bf16", [4000, 70], layout="paged")
    placed = gpu.put(problem)
    table = gpu.put(torch.ones(2, 2048, dtype=torch.int32))
    long = replace(placed, layout=mla.Paged(table, gpu.put(ints([2048 * 64] * 2))))
    values = torch.zeros(2**24, device=gpu.device)
    work = {
        "one_slow_block": lambda: torch.cuda._sleep(10_000_000),
        "many_blocks": values.sin_,
        "a_long_decode": lambda: long.decode(backend=gpu.backend),
    }[neighbour]
    work()
    placed.decode(backend=gpu.backend)
    theirs, ours, outs = torch.cuda.Stream(priority=-1), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    for _ in range(8):
        with torch.cuda.stream(theirs):
            work()
        with torch.cuda.stream(ours):
            outs.append(placed.decode(backend=gpu.backend))
    finish(theirs, ours)
    assert_all_solve(problem, outs)


@pytest.mark.parametrize("own_streams", [False, True], ids=["one_stream", "own_streams"])
def test_several_threads_decode_at_once(target, own_streams):
    if own_streams and not target.on_gpu:
        pytest.skip("needs a GPU")
    problems = [make_problem("fp8", [500, 9], heads=13, seed=seed) for seed in range(4)]
    placed, start = target.put(problems), Barrier(len(problems))
    streams = [torch.cuda.Stream() if own_streams else None for _ in problems]

    def work(problem, stream):
        with torch.cuda.stream(stream) if own_streams else nullcontext():
            start.wait(PATIENCE)
            return [problem.decode(backend=target.backend) for _ in range(8)]

    if target.on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(problems)) as threads:
        outs = list(threads.map(work, placed, streams))
    if own_streams:
        finish(*streams)
    for problem, kept in zip(problems, outs, strict=True):
        assert_all_solve(problem, kept)


@pytest.mark.parametrize("heads", [16, 128])
def test_threads_decode_at_once_on_their_default_streams_which_share_a_handle(pooled_gpu, heads):
    problems = [make_problem("fp8", [1500, 9], heads=heads, seed=seed) for seed in range(4)]
    placed, start = pooled_gpu.put(problems), Barrier(len(problems))
    outs = [[problem.decode(backend=pooled_gpu.backend).zero_() for _ in range(30)] for problem in placed]

    def work(problem, own):
        with torch.cuda.stream(stream := torch.cuda.ExternalStream(PER_THREAD)):
            for calls in own[:1], own:
                start.wait(PATIENCE)
                torch.cuda._sleep(50_000_000)  # calls pile up behind it, and then run side by side
                for out in calls:
                    problem.decode(out=out, backend=pooled_gpu.backend)
            finish(stream)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(problems)) as threads:
        list(threads.map(work, placed, outs))
    for problem, kept in zip(problems, outs, strict=True):
        assert_all_solve(problem, kept)


@pytest.mark.emulated(0)
def test_decode_leaves_each_threads_autocast_as_it_was(target):
    problem, start = target.put(make_problem("bf16", [500])), Barrier(2)

    def work(enabled):
        with torch.autocast("cpu", enabled=enabled):
            for _ in range(8):
                start.wait(PATIENCE)
                problem.decode(backend=target.backend)
            return torch.is_autocast_enabled("cpu")

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, [True, False])) == [True, False]


def test_no_call_waits_for_the_device(gpu):
    problem, kv, slots = gpu.put(
        (make_problem("mxfp4", [70, 9], layout="paged"), torch.randn(2, 576), ints([0, 1]))
    )

    def step():
        mla.quantize(kv, "fp8", backend=gpu.backend)
        mla.append(problem.cache, kv, slots, backend=gpu.backend)
        mla.dequantize(problem.cache, slots, backend=gpu.backend)
        out, lse = problem.decode(return_lse=True, backend=gpu.backend)
        return mla.merge([out, out], [lse, lse], backend=gpu.backend)[0]

    want = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(got, want)


@pytest.mark.parametrize("mode", ["inference", "autocast", "other_default_device"])
def test_torchs_modes_change_no_bit(target, mode):
    problem = target.put(make_problem("mxfp4", [130, 9], layout="paged", q_len=2))
    want = problem.decode(backend=target.backend)
    with {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast(target.device.type, torch.bfloat16),
        "other_default_device": torch.device("meta"),
    }[mode]:
        got = problem.decode(backend=target.backend)
    assert_same_bits(got, want)


def test_a_lowered_matmul_precision_costs_no_accuracy(target):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        target.check(make_problem("fp8", [300, 300], score_std=100))
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_query_that_requires_a_gradient_is_taken_under_no_grad(target):
    problem = make_problem("bf16", [70])
    placed = target.put(problem)
    placed.q.requires_grad_()
    with torch.no_grad():
        out = placed.decode(backend=target.backend)
    assert not out.requires_grad
    assert_solves(problem, out)
