"""Sinks, tree masks and a second cache."""

from dataclasses import replace

import pytest
import torch
from support import (
    UNWRITTEN,
    assert_close,
    assert_lse_close,
    assert_same_bits,
    assert_solves,
    dense_layouts,
    ints,
    some_requests,
    spread,
    values_of,
)

import mixed_mla as mla
from mixed_mla import reference
from mixed_mla.testing import LAYOUTS, make_problem

kernels = pytest.mark.parametrize(
    ("format", "heads"), [("bf16", 5), ("bf16", 32), ("fp8", 12), ("mxfp4", 40)]
)


def with_sinks(problem):
    sinks = 4 + 3 * torch.randn(problem.q.shape[-2])
    sinks[:3] = torch.tensor([-torch.inf, torch.inf, -200])
    return replace(problem, sinks=sinks)


def with_mask(problem):
    batch, q_len = problem.q.shape[:2]
    return replace(problem, mask=torch.rand(batch, q_len, q_len) < 0.5)


def test_the_reference_by_its_definition():
    q, keys, sinks = torch.randn(3, 2, 576).double(), torch.randn(5, 576).double(), torch.tensor([0.5, 2])
    mask = torch.tensor([[1, 0, 0], [0, 1, 1], [0, 0, 0]], dtype=torch.bool)
    out, lse = reference.attend(q, keys, 0.05, sinks=sinks, mask=mask)
    for i, seen in enumerate([[0, 1, 2], [0, 1, 3, 4], [0, 1]]):
        weights = (0.05 * q[i] @ keys[seen].T).exp()
        total = weights.sum(1) + sinks.double().exp()
        torch.testing.assert_close(out[i], weights @ keys[seen, :512] / total[:, None])
        torch.testing.assert_close(lse[i], total.log())


@kernels
@pytest.mark.parametrize("lengths", [[500, 0, 1, 70], [900], [64, 3] * 4], ids=["uneven", "one", "many"])
def test_sinks(target, format, heads, lengths):
    problem = with_sinks(make_problem(format, lengths, heads=heads, q_len=2))
    for invariant in False, True:
        out, _ = target.check(problem, batch_invariant=invariant)
        assert not out[:, :, 1].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sinks_in_each_layout(target, layout):
    q_len = 2 if layout == "sparse" else [1, 0, 3]
    target.check(with_sinks(make_problem("fp8", [150, 4, 2], heads=5, q_len=q_len, layout=layout)))


@kernels
def test_a_long_request_counts_its_sink_once(target, short_stretches, format, heads):
    problem = with_sinks(make_problem(format, [1000], heads=heads, q_len=2))
    target.check(problem)
    target.check(problem, batch_invariant=True)


@kernels
@pytest.mark.parametrize("lengths", [[500, 0, 1, 70], [900]], ids=["uneven", "one"])
@pytest.mark.parametrize("q_len", [2, "packed"])
def test_an_lse_without_the_sinks(target, short_stretches, format, heads, lengths, q_len):
    q_len = [2] * len(lengths) if q_len == "packed" else q_len
    problem = with_sinks(make_problem(format, lengths, heads=heads, q_len=q_len))
    for invariant in False, True:
        out, lse = target.decode(problem, lse_without_sinks=True, batch_invariant=invariant)
        assert_solves(problem, out)
        for got, (_, want) in zip(problem.split(lse), replace(problem, sinks=None).expected(), strict=True):
            assert_lse_close(got, want)


def test_a_part_with_sinks_merges_with_one_without(target):
    problem = with_sinks(make_problem("bf16", [90], heads=5, q_len=2, causal=False))
    first = replace(problem, layout=mla.Ragged(ints([0, 30])))
    second = replace(problem, layout=mla.Ragged(ints([30, 90])), sinks=None)
    assert_solves(problem, *mla.merge(*zip(target.decode(first), target.decode(second), strict=True)))


@kernels
@dense_layouts
def test_a_mask(target, format, heads, layout):
    problem = with_mask(make_problem(format, [322, 2, 0, 64, 4], heads=heads, q_len=4, layout=layout))
    target.check(problem)
    target.check(problem, causal=False, mask=problem.mask.permute(2, 1, 0).contiguous().permute(2, 1, 0))


def test_a_mask_that_is_wider_than_a_tile_and_shared(target, short_stretches):
    problem = with_sinks(make_problem("bf16", [290, 75], heads=3, q_len=70))
    problem = replace(problem, mask=(torch.rand(70, 70) < 0.2).expand(2, -1, -1))
    target.check(problem)
    target.check(problem, batch_invariant=True)


def test_a_triangle_gives_what_causal_does(target):
    problem = make_problem("fp8", [130, 2], heads=5, q_len=3)
    masked = replace(problem, mask=torch.ones(2, 3, 3, dtype=torch.bool).tril())
    assert_solves(problem, *target.decode(masked))


def over_both(near, far):
    """`(out, lse)` for each query, from the keys that it sees."""
    for b, q in enumerate(near.split(near.q) if near.q_indptr is not None else near.q):
        for i, row in enumerate(q):
            own, more = (x.slots[b * len(q) + i if x.layout.kind == "sparse" else b] for x in (near, far))
            if near.layout.kind != "sparse":
                own = own[: max(len(own) - len(q) + i + 1, 0)]
            keys = torch.cat([values_of(near.cache, own), values_of(far.cache, more)])
            yield reference.attend(row[None], keys, near.softmax_scale, sinks=near.sinks)


def assert_over_both(near, far, out, lse):
    rows = out.flatten(0, -3), lse.flatten(0, -2)
    for got, got_lse, (want, want_lse) in zip(*rows, over_both(near, far), strict=True):
        assert_close(got, want[0])
        assert_lse_close(got_lse, want_lse[0])


@pytest.mark.parametrize(
    ("first", "second"), [("paged", "sparse"), ("sparse", "ragged"), ("sparse", "sparse")]
)
@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_a_second_cache_shares_the_softmax(target, first, second, format):
    near = with_sinks(make_problem("bf16", [70, 0, 1, 0], heads=5, q_len=2, layout=first))
    far = make_problem(format, [130, 9, 0, 0], heads=5, q_len=2, layout=second, page_size=2, seed=1)
    extra = far.cache, far.layout
    assert_over_both(near, far, *target.decode(near, extra=extra))
    out = spread(torch.zeros(4, 2, 5, 512, dtype=torch.bfloat16))
    assert_over_both(near, far, *target.decode(near, extra=list(extra), out=out))
    options = {"softmax_scale": near.softmax_scale, "sinks": near.sinks, "extra": extra}
    want, want_lse = reference.decode(near.q, near.cache, near.layout, **options)
    assert_over_both(near, far, want, want_lse.float())


def two_lists(format, near, far, **sizes):
    """As DeepSeek-V4 has them, which Hopper takes in one launch."""
    first = make_problem(format, near, layout="sparse", **sizes)
    return replace(first, extra=make_problem(format, far, layout="sparse", page_size=2, seed=1, **sizes))


def counted(problem):
    """The lists lose their holes and get lengths, past which they hold garbage."""
    indices = torch.full_like(problem.layout.indices, 2**31 - 1)
    for row, own in zip(indices.flatten(0, 1), problem.slots, strict=True):
        row[: len(own)] = own
    lengths = ints([len(own) for own in problem.slots]).view(indices.shape[:2])
    return replace(
        problem, layout=mla.Sparse(indices, lengths), extra=problem.extra and counted(problem.extra)
    )


@pytest.mark.parametrize(("format", "heads"), [("fp8_v4", 64), ("fp8_v4", 5), ("bf16", 64), ("mxfp4", 20)])
@pytest.mark.parametrize(
    ("near", "far"), [([128, 0, 64, 1, 0], [200, 70, 0, 1, 0]), ([70], [600]), ([300], [3]), ([0], [9])]
)
def test_two_lists_of_slots(target, short_stretches, format, heads, near, far):
    problem = with_sinks(two_lists(format, near, far, heads=heads, q_len=2))
    target.check(problem)
    target.check(counted(problem))
    target.check(counted(problem), batch_invariant=True)


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("tensor", ["indices", "lengths"])
def test_a_bad_value_in_either_list_spoils_its_request_alone(target, second, tensor):
    problem = counted(two_lists("fp8_v4", [70, 70], [9, 9], heads=5, q_len=2))
    getattr((problem.extra if second else problem).layout, tensor)[0] = 10**6
    out, lse = target.decode(problem)
    assert out[0].isnan().all()
    assert_solves(problem, out, lse, but=(0, 1))


def test_out_may_lie_in_the_second_cache(target):
    problem = two_lists("bf16", [9, 9], [70, 70], heads=64, rotary=0)
    placed = target.put(problem)
    out = placed.extra.cache.data.view(-1)[: 2 * 64 * 512].view(2, 64, 512)
    assert_solves(problem, placed.decode(out=out, backend=target.backend).cpu())


def test_a_second_cache_leaves_the_rows_of_no_request(target):
    near = make_problem("bf16", [70, 5, 3], heads=4, q_len=[2, 0, 1])
    far = make_problem("bf16", [9, 9, 70], seed=1)
    padded = replace(near, q=torch.cat([near.q, near.q[:2]]))
    out, lse = target.decode(padded, extra=(far.cache, far.layout), fill=UNWRITTEN)
    assert_over_both(near, far, out[:3], lse[:3])
    assert (out[3:] == UNWRITTEN).all()


def test_a_bad_value_in_extra_spoils_its_request_alone(target):
    near, far = make_problem("bf16", [9, 9]), make_problem("bf16", [9, 9], layout="paged")
    far.layout.table[0, 0] = 99
    out, _ = target.decode(near, extra=(far.cache, far.layout))
    assert out[0].isnan().all() and out[1].isfinite().all()
    with pytest.raises(ValueError, match="In extra: Request 0: page 99"):
        mla.validate(near.q, near.cache, near.layout, extra=(far.cache, far.layout))


def test_explain_and_warmup_cover_the_second_cache(target):
    near, far = (target.put(make_problem(format, [9])) for format in ("bf16", "fp8"))
    arguments, options = (near.q, near.cache, near.layout), {"backend": target.backend}
    assert "then for extra" in mla.explain(*arguments, extra=(far.cache, far.layout), **options)
    assert mla.warmup(*arguments, extra=(far.cache, far.layout), **options) > mla.warmup(
        *arguments, **options
    )


def everything(device):
    near = with_mask(with_sinks(make_problem("bf16", [70, 9], heads=4, q_len=3, layout="paged")))
    far = make_problem("mxfp4", [9, 130], seed=1)
    near, extra = device.put((near, (far.cache, far.layout)))
    return near.q, near.cache, near.layout, near.sinks, near.mask, extra


def step(q, cache, layout, sinks, mask, extra, **options):
    return mla.decode(q, cache, layout, softmax_scale=0.05, sinks=sinks, mask=mask, extra=extra, **options)


@pytest.mark.compiles
def test_compiled(device):
    inputs = everything(device)
    assert_same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs), step(*inputs))


def test_a_graph_reads_new_values(pooled_gpu):
    inputs, graph = everything(pooled_gpu), torch.cuda.CUDAGraph()
    step(*inputs, backend=pooled_gpu.backend)
    with torch.cuda.graph(graph):
        out = step(*inputs, backend=pooled_gpu.backend)
    *_, sinks, mask, (_, layout) = inputs
    sinks.normal_(), mask.logical_not_(), layout.tensors[0][1:2].fill_(100)
    graph.replay()
    assert_same_bits(out, step(*inputs, backend=pooled_gpu.backend))


GOOD = make_problem("bf16", [9, 9, 9], heads=4, q_len=2)
TREE = torch.ones(3, 2, 2, dtype=torch.bool)


def extra_of(problem):
    return problem.cache, problem.layout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sinks": torch.zeros(5)}, r"sinks has shape \(5,\); expected \(4,\)"),
        ({"sinks": torch.zeros(4).bfloat16()}, "sinks has dtype"),
        ({"sinks": torch.zeros(8)[::2]}, "sinks has stride 2"),
        ({"sinks": torch.zeros(4, device="meta")}, "sinks is on device meta"),
        ({"sinks": [0.0] * 4}, "sinks is a list"),
        ({"sinks": torch.zeros(4, requires_grad=True)}, "sinks requires a gradient"),
        ({"mask": TREE[:2]}, r"mask has shape \(2, 2, 2\); expected \(3, 2, 2\)"),
        ({"mask": TREE[0]}, "mask has shape"),
        ({"mask": TREE.float()}, "mask has dtype"),
        ({"extra": GOOD.cache}, r"extra is a KVCache; expected a \(KVCache, layout\) pair"),
        ({"extra": (GOOD.cache.data, GOOD.layout)}, "extra is a tuple"),
        ({"extra": extra_of(some_requests(GOOD, 0, 2))}, "a batch of 3 requests, but .* has 2"),
        ({"extra": extra_of(make_problem("fp16", [1] * 3))}, "In extra: q has dtype"),
        (
            {"extra": extra_of(make_problem("bf16", [1] * 3, rotary=0))},
            "extra's tokens have 512 latent and 0",
        ),
    ],
)
@pytest.mark.parametrize("after_a_good_call", [False, True])
def test_a_bad_option_is_named_before_anything_is_written(options, message, after_a_good_call):
    out, good = (
        torch.zeros(3, 2, 4, 512).bfloat16(),
        {"sinks": torch.zeros(4), "mask": TREE, "extra": extra_of(GOOD)},
    )
    if after_a_good_call:
        GOOD.decode(out=out.clone(), **{name: good[name] for name in options})
    with pytest.raises((TypeError, ValueError), match=message):
        GOOD.decode(out=out, **options)
    assert not out.any()


@pytest.mark.parametrize(
    ("changes", "message"), [({"q_len": [2] * 3}, "q_indptr"), ({"q_len": 2, "layout": "sparse"}, "Sparse")]
)
def test_a_mask_needs_whole_requests_of_one_size(changes, message):
    with pytest.raises(ValueError, match=f"mask does not go with {message}"):
        make_problem("bf16", [9] * 3, **changes).decode(mask=TREE)
