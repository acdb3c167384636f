"""decode against float64, over lengths and over the range of values."""

import math
from dataclasses import replace

import pytest
import torch
from support import (
    assert_close,
    assert_lse_close,
    assert_solves,
    every_format,
    every_layout,
    ints,
    token_bytes,
    values_of,
)

import mixed_mla as mla
from mixed_mla.testing import make_problem

# A GPU gives each tile of a small problem to another block, unless the request must stay whole.
split_or_whole = pytest.mark.parametrize("whole", [False, True], ids=["split", "whole"])
few_or_many_heads = pytest.mark.parametrize("heads", [16, 64])


@every_format
@every_layout
def test_lengths_round_the_edges_of_tiles(target, format, layout):
    target.check(make_problem(format, [1, 2, 15, 31, 32, 33, 63, 64, 65, 127, 128, 129], layout=layout))


@every_format
@pytest.mark.emulated(0)
def test_a_long_request_among_short_ones(target, format):
    target.check(make_problem(format, [3, 9001, 0, 70, 1], layout="paged"))


@every_format
@pytest.mark.emulated(0)
def test_more_requests_than_a_gpu_has_processors(target, format):
    target.check(make_problem(format, [request * 7 % 23 for request in range(300)]))


@every_format
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("score_std", [0.01, 10, 100])
@split_or_whole
def test_flat_and_sharp_scores(target, format, heads, score_std, whole):
    target.check(make_problem(format, [1100, 40], heads=heads, score_std=score_std), batch_invariant=whole)


@every_format
def test_sharp_scores_with_one_head_to_a_request(target, format):
    """No other head's row hides the error of one whose two best scores nearly tie."""
    target.check(make_problem(format, [24] * 48, heads=1, score_std=100))


@pytest.mark.parametrize("softmax_scale", [0.0, -0.1, 1])
@few_or_many_heads
@split_or_whole
def test_any_finite_softmax_scale(target, softmax_scale, heads, whole):
    problem = make_problem("bf16", [300, 1, 0], heads=heads, q_len=2)
    target.check(replace(problem, softmax_scale=softmax_scale), batch_invariant=whole)


@every_layout
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("exponent", [-8, 9, 18])
def test_latents_far_from_one_and_past_the_range_of_fp16(target, format, layout, exponent):
    target.check(make_problem(format, [150, 9], layout=layout, magnitude=2.0**exponent))


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_requests_of_very_different_sizes_share_a_call(target, format):
    problem = make_problem(format, [90, 90, 90])
    sizes = 2.0 ** torch.tensor([-8, 18, 0])
    latents = torch.randn(3, 90, 576) * sizes[:, None, None]
    cache = mla.quantize(latents.flatten(0, 1), format, backend="cpu")
    target.check(replace(problem, cache=cache, q=(problem.q / sizes[:, None, None]).bfloat16()))


def with_scores(format, layout, scores, heads=16):
    """A problem whose one request has about these scaled scores, by way of its first rotary value."""
    problem = make_problem(format, [len(scores)], layout=layout, heads=heads)
    latents = torch.randn(len(scores), 576)
    latents[:, 512] = scores / scores.abs().max() * 8
    mla.append(problem.cache, latents, problem.slots[0], backend="cpu")
    problem.q[..., 512] = scores.abs().max() / 8 / problem.softmax_scale
    return problem


@every_format
@every_layout
@pytest.mark.parametrize("level", [1e4, -1e4])
def test_large_logits_do_not_overflow(target, format, layout, level):
    _, lse = target.check(with_scores(format, layout, torch.full((200,), level)))
    assert (lse / level).min() > 0.9


@every_format
@pytest.mark.parametrize(
    "scores",
    [torch.linspace(*ends, 1300) for ends in ((0, 300), (0, 20), (300, 0))]
    + [1e4 * (torch.arange(1300) == peak) for peak in (700, 1299)],
    ids=["rising", "creeping", "falling", "middle", "last"],
)
@few_or_many_heads
@split_or_whole
def test_a_maximum_that_moves_does_not_overflow(target, format, scores, heads, whole):
    target.check(with_scores(format, "ragged", scores, heads), batch_invariant=whole)


@every_format
@pytest.mark.parametrize(("layout", "heads"), [("ragged", 16), ("paged", 10), ("page_list", 32)])
@pytest.mark.parametrize("score_std", [1, 30])
@split_or_whole
@pytest.mark.emulated(4)
@pytest.mark.usefixtures("short_stretches")
def test_the_stretches_of_a_split_are_joined(target, format, layout, heads, score_std, whole):
    """A GPU splits only a longer request so that each part has several stretches."""
    lengths = [257, 60_000 if target.on_gpu and not whole else 1100, 0, 128]
    q_len = 1 if heads == 16 else 2
    problem = make_problem(format, lengths, layout=layout, heads=heads, q_len=q_len, score_std=score_std)
    target.check(problem, batch_invariant=whole)


@pytest.mark.parametrize("format", ["fp16", "mxfp4"])
@few_or_many_heads
@pytest.mark.usefixtures("short_stretches")
def test_a_stretch_may_be_empty_or_bad(target, format, heads):
    problem = make_problem(format, [400, 400], layout="sparse", heads=heads)
    indices = problem.layout.tensors[1]
    indices[0, 0, :128] = indices[0, 0, 256:384] = -1
    indices[1, 0, 5] = 10**6
    problem.slots[0] = indices[0, 0][indices[0, 0] >= 0].long()
    out, lse = target.decode(problem, fill=0, batch_invariant=True)
    assert out[1].isnan().all() and lse[1].isnan().all()
    assert_solves(problem, out, lse, but={1})


def repeated(problem, times):
    """The problem's one request, of whole pages, over and over. That changes no result but the LSE."""
    _, table, lengths = problem.layout.tensors
    return replace(problem, layout=mla.Paged(table[:, :-1].repeat(1, times), lengths * times))


@pytest.mark.large
@every_format
@few_or_many_heads
def test_a_long_sum_on_one_worker_does_not_drift(target, format, heads):
    """The channels have a mean, so the sums grow, and what matrix units cut off adds up."""
    if target.backend == "cpu" and (format, heads) != ("bf16", 16):
        pytest.skip("the CPU back end sums alike in every format")
    problem = make_problem(format, [4096], layout="paged", heads=heads)
    mla.append(problem.cache, torch.randn(4096, 576) + torch.randn(576), problem.slots[0], backend="cpu")
    times = 4096 if target.on_gpu else 256
    out, lse = target.decode(repeated(problem, times), batch_invariant=True)
    assert_solves(problem, out, lse - math.log(times))


@every_format
@few_or_many_heads
def test_faint_tokens_count_behind_a_dominant_one_of_value_zero(target, format, heads):
    """They are all that there is of the result. usage.md gives these gaps as the limits."""
    size = 4096 if format == "fp16" else 1  # the result must lie in its type's range
    problem = make_problem(format, [200], heads=heads, magnitude=size)
    latents = size * torch.randn(200, 576)
    latents[:, 512:], latents[0], latents[0, 512:] = 0, 0, 4 * size
    mla.append(problem.cache, latents, problem.slots[0], backend="cpu")
    problem.q[..., 512:] = (19 if heads <= 16 else 16) / problem.softmax_scale / (256 * size)
    target.check(problem, batch_invariant=True)


@every_format
@every_layout
def test_lse_is_the_natural_log_with_the_scale_included(target, format, layout):
    problem = replace(make_problem(format, [1, 77], layout=layout), softmax_scale=0.135)
    problem.q[1] = 0
    _, lse = target.decode(problem)
    only_score = 0.135 * problem.q[0].double() @ values_of(problem.cache, problem.slots[0])[0]
    assert_lse_close(lse, torch.stack([only_score, torch.full_like(only_score, 77).log()]))


@every_layout
@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])
def test_the_fp8_scale_is_read_at_each_call_and_applies_to_keys_and_values(target, format, layout):
    problem = make_problem(format, [130, 7], layout=layout, magnitude=10)
    placed = target.put(problem)
    for scale in 0.37, 2.9:
        problem.cache.scales.fill_(scale)
        placed.cache.scales.fill_(scale)
        assert_solves(problem, *placed.decode(return_lse=True, backend=target.backend))


@every_layout
def test_fp8_block_scales_are_read_at_each_call_and_need_not_be_powers_of_two(target, layout):
    problem = make_problem("fp8_block", [130, 7], layout=layout, score_std=10)
    placed = target.put(problem)
    for scales in [0.013] * 4, [0.013, 0.0007, 0.0, 0.021]:
        problem.cache.data[..., 512:528] = torch.tensor(scales).view(torch.uint8)
        placed.cache.data.copy_(problem.cache.data)
        assert_solves(problem, *placed.decode(return_lse=True, backend=target.backend))


@pytest.mark.parametrize(
    ("dtype", "nan_codes"), [(torch.float8_e4m3fn, [0x7F, 0xFF]), (torch.float8_e4m3fnuz, [0x80])], ids=str
)
@pytest.mark.parametrize("heads", [16, 128])
def test_each_fp8_flavour_reads_every_byte_by_its_own_rule(target, dtype, nan_codes, heads):
    """A request of one token returns that token, so each code shows by itself."""
    codes = ints([code for code in range(256) if code not in nan_codes], torch.uint8)
    data = codes.repeat(3)[None, :576].view(dtype)
    cache = mla.KVCache(data, "fp8", scales=torch.tensor(0.5))
    problem = replace(make_problem("bf16", [1], heads=heads, score_std=0.1), cache=cache)
    out, _ = target.check(problem)
    assert torch.equal(out[0].float(), 0.5 * data[:, :512].float().expand(heads, -1))


@every_layout
@pytest.mark.parametrize(("format", "code"), [("fp8", 0x80), ("fp8_block", 0x80), ("fp8_fnuz", 0xFF)])
def test_the_nan_of_one_fp8_flavour_is_a_number_in_the_other(target, format, code, layout):
    problem = make_problem(format, [70], layout=layout)
    for slot in problem.slots[0][::9]:
        token_bytes(problem.cache, slot)[:512:37] = code
    target.check(problem)


@every_format
def test_tokens_of_zeros_give_zeros(target, format):
    problem = make_problem(format, [70])
    out, _ = target.check(replace(problem, cache=mla.quantize(torch.zeros(70, 576), format, backend="cpu")))
    assert not out.any()


@every_format
@pytest.mark.parametrize("layout", ["paged", "page_list", "sparse"])
@pytest.mark.parametrize("page_size", [1, 2, 8, 16, 64, 256])
@pytest.mark.emulated(0)
def test_every_token_counts_at_any_page_size(target, format, layout, page_size):
    """Each head's query is one of the keys, which then dominates: that key must come back."""
    problem = make_problem(format, [272], layout=layout, page_size=page_size)
    keys = values_of(problem.cache, problem.slots[0])
    cache, placed, queries = target.put((problem.cache, problem.layout, keys.to(problem.q.dtype)))
    outs = [
        mla.decode(q[None], cache, placed, softmax_scale=1.0, backend=target.backend)
        for q in queries.split(16)
    ]
    errors = (torch.cat(outs, 1)[0].cpu() - keys[:, :512]).norm(dim=1) / keys[:, :512].norm(dim=1)
    assert errors.max() <= 5e-3, f"position {errors.argmax()} is lost"


@every_format
@pytest.mark.emulated(0)
def test_every_token_counts_in_a_request_that_is_split(target, format):
    problem = make_problem(format, [2048], heads=128, q_len=2, causal=False)
    keys = values_of(problem.cache, problem.slots[0])
    chosen = torch.cat([torch.arange(0, 2048, 16), torch.arange(15, 2048, 16)])
    q = keys[chosen].to(problem.q.dtype).view_as(problem.q)
    out, _ = target.decode(replace(problem, q=q, softmax_scale=1.0))
    for position, row in zip(chosen, out.view(-1, 512), strict=True):
        assert_close(row, keys[position, :512], f"position {position}")
