"""Very large caches and batches, and the memory that a call takes."""

import gc
from dataclasses import replace

import pytest
import torch
from support import (
    FORMATS,
    assert_lse_close,
    assert_same_bits,
    assert_solves,
    every_format,
    every_layout,
    ints,
    spread,
    with_tensors,
)
from torch.profiler import ProfilerActivity, profile

import mixed_mla as mla
from mixed_mla.layouts import Layout
from mixed_mla.testing import GARBAGE, LAYOUTS, TOLERANCE, make_problem

PAGE = 16
FIRST_FAR_SLOT = 3_728_271  # the first whose values all lie past element 2^31


def untouched(target, *shape):
    """Bytes that cost a CPU nothing until they are written."""
    try:
        return torch.empty(shape, dtype=torch.uint8, device=target.device)
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        pytest.skip(f"needs {torch.Size(shape).numel() / 2**30:.1f} GiB")


def moved(layout, pages):
    """The same layout, some pages further into the cache."""
    indptr, indices, lengths = layout.tensors
    if indices is None:
        return mla.Ragged(indptr + pages * PAGE)
    step = pages * PAGE if isinstance(layout, mla.Sparse) else pages
    real = (indices >= 0) & (indices != GARBAGE)
    return Layout(layout.kind, indptr, torch.where(real, indices + step, indices), lengths)


def assert_appends(target, cache, slots):
    """Tokens appended to these slots have the values that they would have in a cache of their own."""
    kv, slots = target.put((torch.randn(len(slots), 576), ints(slots)))
    scale = cache.scales if cache.format in ("fp8", "fp8_fnuz") else None
    alone = mla.quantize(kv, cache.format, scale=scale, backend=target.backend)
    mla.append(cache, kv, slots, backend=target.backend)
    assert_same_bits(*(mla.dequantize(*x, backend=target.backend) for x in ((cache, slots), (alone,))))
    for slot, want in zip(slots.tolist(), alone.data.view(torch.uint8), strict=True):
        assert_same_bits(cache.data.view(torch.uint8)[slot // PAGE, slot % PAGE], want)


@pytest.mark.large
@every_format
def test_slots_past_32_bit_offsets(target, format):
    pages, like = 2 * FIRST_FAR_SLOT // PAGE + 32, make_problem(format, [1]).cache
    data = untouched(target, pages, PAGE, like.data[0].nbytes)
    apart = format.startswith("mxfp4")
    scales = untouched(target, pages, PAGE, like.scales.shape[-1]) if apart else target.put(like.scales)
    cache = mla.KVCache(data.view(like.data.dtype), format, scales=scales)
    for slot in FIRST_FAR_SLOT, 2 * FIRST_FAR_SLOT:
        first = slot // PAGE - 4  # so that the requests lie on both sides of it
        for layout in LAYOUTS:
            problem = make_problem(format, [150, 20], layout=layout, page_size=PAGE)
            for big, small in zip((data, scales), problem.cache.tensors, strict=False):
                if big is not None and big.ndim == 3:
                    small = small.view(torch.uint8).flatten(0, -2)
                    big.flatten(0, 1)[first * PAGE :][: len(small)].copy_(small)
            q, far = target.put((problem.q, moved(problem.layout, first)))
            assert_solves(
                problem, replace(problem, q=q, cache=cache, layout=far).decode(backend=target.backend)
            )
        assert_appends(target, cache, [slot - 1, slot, slot + 1])


@pytest.mark.large
def test_a_layers_view_of_a_pool_past_4_gib(target):
    pool = untouched(target, 9, 2**29 + 2**20)  # the last page starts past byte 2^32
    for format in FORMATS:
        for layout in "paged", "page_list", "sparse":
            problem = make_problem(format, [90, 16], layout=layout, page_size=PAGE)
            small, scales = problem.cache.data, target.put(problem.cache.scales)
            data = pool[:, 2**20 :][:, : small[0].nbytes].unflatten(1, (PAGE, -1))
            # make_problem leaves its first and last pages unused; here the pool's last page must count.
            data[1:].copy_(small.view(torch.uint8)[:-1])
            if format.startswith("mxfp4"):
                scales = pool[:, : scales[0].nbytes].unflatten(1, (PAGE, -1))
                scales[1:].copy_(problem.cache.scales[:-1])
            cache = mla.KVCache(data.view(small.dtype), format, scales=scales)
            q, far = target.put((problem.q, moved(problem.layout, 1)))
            assert_solves(
                problem, replace(problem, q=q, cache=cache, layout=far).decode(backend=target.backend)
            )
        assert_appends(target, cache, [0, 4 * PAGE + 1, 9 * PAGE - 1])


@pytest.mark.large
def test_q_and_out_whose_requests_lie_past_32_bit_offsets(target):
    problem, pool = make_problem("bf16", [600, 9, 70]), untouched(target, 2**32 + 2**20).view(torch.bfloat16)
    q = pool.as_strided((3, 16, 576), (2**30, 576, 1))
    out = pool.as_strided((3, 16, 512), (2**30, 512, 1), 2**16)
    q.copy_(problem.q)
    replace(target.put(problem), q=q).decode(out=out, backend=target.backend)
    assert_solves(problem, out.contiguous())


@pytest.mark.large
@pytest.mark.parametrize(("format", "layout"), [("bf16", "paged"), ("fp8", "ragged"), ("mxfp4", "sparse")])
def test_65536_short_requests(target, format, layout):
    """32 requests, over and over."""
    if target.backend == "cpu" and layout != "paged":
        pytest.skip("the CPU back end takes one request at a time, so one layout shows all")
    repeats, lengths = 2048, [3, 0, 1, 2, 5, 1, 4, 1] * 4
    if target.backend == "cpu":
        lengths[4:] = [0] * 28  # it takes half a millisecond over each request that has tokens
    problem = make_problem(format, lengths, layout=layout, heads=1, page_size=4)
    placed = target.put(problem)
    _, indices, given = placed.layout.tensors
    if layout == "ragged":
        tokens = placed.cache.data[: sum(lengths)].view(torch.uint8).repeat(repeats, 1)
        placed.cache = with_tensors(placed.cache, data=tokens)
        placed.layout = mla.Ragged(target.put(ints([0, *lengths * repeats]).cumsum(0).int()))
    elif layout == "paged":
        placed.layout = mla.Paged(indices.repeat(repeats, 1), given.repeat(repeats))
    else:
        placed.layout = mla.Sparse(indices.repeat(repeats, 1, 1))
    placed.q = placed.q.repeat(repeats, 1, 1)
    out, lse = (x.cpu() for x in placed.decode(return_lse=True, backend=target.backend))
    want, want_lse = (torch.cat(x) for x in zip(*problem.expected(), strict=True))
    errors = (out.view(repeats, 32, 512) - want[:, 0].float()).norm(dim=2)
    assert (errors <= TOLERANCE * want[:, 0].norm(dim=1)).all()
    assert_lse_close(lse, want_lse.repeat(repeats, 1))


def of_length(format, layout, length, target):
    """One request over a strided cache of that many slots."""
    small = make_problem(format, [PAGE], layout="paged", page_size=PAGE)
    pages = length // PAGE
    data = spread(small.cache.data[1].view(torch.uint8).repeat(pages, 1, 1)).view(small.cache.data.dtype)
    scales = small.cache.scales[1].repeat(pages, 1, 1) if format.startswith("mxfp4") else small.cache.scales
    placed = {
        "ragged": mla.Ragged(ints([0, length])),
        "paged": mla.Paged(torch.arange(pages)[None], ints([length])),
        "page_list": mla.PageList(ints([0, pages]), torch.arange(pages)),
        "sparse": mla.Sparse(torch.arange(length)[None]),
    }[layout]
    return target.put(replace(small, cache=mla.KVCache(data, format, scales=scales), layout=placed))


def peak_host_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


@pytest.mark.parametrize(("format", "layout"), list(zip(FORMATS, LAYOUTS * 3, strict=False)))
def test_host_memory_does_not_grow_with_the_cache(target, format, layout):
    if target.backend != "cpu":
        pytest.skip("measures the CPU back end")
    problems = [of_length(format, layout, length, target) for length in (3072, 24576)]
    short, long = (peak_host_bytes(lambda p=p: p.decode(backend="cpu")) for p in problems)
    assert 0 < long <= short
    assert long <= mla.warmup(problems[1].q, problems[1].cache, problems[1].layout, backend="cpu")


@every_layout
def test_reported_scratch_does_not_grow_with_length(target, layout):
    t = {"dtype": torch.int32, "device": target.device}
    q, row = (torch.empty(*shape, 576, dtype=torch.bfloat16, device=target.device) for shape in ((4, 16), ()))
    sizes = []
    for pages in 2**10, 2**20:
        table, lengths = torch.empty(1, **t).expand(4, pages), torch.empty(4, **t)
        placed = {
            "ragged": mla.Ragged(torch.empty(5, **t)),
            "paged": mla.Paged(table, lengths),
            "page_list": mla.PageList(torch.empty(5, **t), table[0]),
            "sparse": mla.Sparse(torch.empty(1, **t).expand(4, pages * 64)),
        }[layout]
        sizes.append(mla.warmup(q, mla.KVCache(row.expand(pages, 64, 576)), placed, backend=target.backend))
    assert sizes[1] <= sizes[0]


@pytest.fixture(params=["default_stream", "side_stream"])
def either_stream(request, gpu):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side_stream" else None):
        yield


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.usefixtures("either_stream")
def test_device_memory_does_not_grow_with_length_and_is_given_back(pooled_gpu, invariant):
    problem = pooled_gpu.put(make_problem("bf16", [64], layout="paged"))
    table, lengths = pooled_gpu.put((torch.ones(1, 4096, dtype=torch.int32), ints([64])))
    problem.layout = mla.Paged(table, lengths)
    options = {"batch_invariant": invariant, "backend": pooled_gpu.backend}
    out = problem.decode(**options)
    reported, peaks = mla.warmup(problem.q, problem.cache, problem.layout, **options), []
    gc.collect()  # so that no earlier test's tensor is freed between two readings
    for length in 64, 64 * 4096:
        lengths.fill_(length)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        problem.decode(out=out, **options)
        after = torch.cuda.memory_stats()
        peaks.append(after["requested_bytes.all.peak"] - before)
        assert after["requested_bytes.all.current"] <= before
    assert peaks[1] <= peaks[0] <= reported
