"""A decode loop over two paged caches: each request's first and newest tokens in bf16, and the rest in MXFP4.

A step reads no value on the host, so on a GPU one CUDA graph serves them all.
"""

import torch

import mixed_mla as mla
from mixed_mla import testing

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, heads, page_size, first, window = 4, 16, 64, 4, 128
floats = {"dtype": torch.bfloat16, "device": device}


def paged(format: str, tokens_each: int) -> tuple[mla.KVCache, mla.Paged]:
    pages = batch * -(-tokens_each // page_size)
    table = torch.randperm(pages, device=device).view(batch, -1)
    cache = mla.KVCache.empty(pages, page_size, format, device=device)
    return cache, mla.Paged(table, table.new_zeros(batch))  # it reads both tensors anew at each call


# The near cache has the first tokens, and then a ring. Softmax takes tokens in any order, so one query needs
# no more. Several for a request, as with drafts, would each need a Sparse list of the ring's slots.
near, near_layout = paged("bf16", first + window)
# The far cache gets every later token as it comes, and its lengths leave out those that the ring still has.
far, far_layout = paged("mxfp4", 512)
lengths = torch.zeros(batch, dtype=torch.int64, device=device)


def slots_of(layout: mla.Paged, places: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    places = places.where(wanted, 0)
    slots = layout.table.gather(1, places // page_size) * page_size + places % page_size
    return slots.where(wanted, -1)  # -1 is padding


def append(tokens: torch.Tensor, counts: torch.Tensor) -> None:
    """The first `counts[b]` of `tokens[b]`, for each request."""
    positions = lengths[:, None] + torch.arange(tokens.shape[1], device=device)
    lengths.add_(counts)
    is_real, is_first = positions < lengths[:, None], positions < first
    is_near = is_first | (positions >= lengths[:, None] - window)  # a slot may come only once in a call
    in_ring = first + (positions - first) % window
    mla.append(near, tokens, slots_of(near_layout, positions.where(is_first, in_ring), is_real & is_near))
    mla.append(far, tokens, slots_of(far_layout, positions - first, is_real & ~is_first))
    near_layout.lengths.copy_(lengths.clamp(max=first + window))
    far_layout.lengths.copy_(lengths - near_layout.lengths)


prompts, prompt_lengths = torch.randn(batch, 300, 576, **floats), [300, 17, 0, 130]
append(prompts, torch.tensor(prompt_lengths, device=device))

q, token = torch.randn(batch, heads, 576, **floats), torch.randn(batch, 1, 576, **floats)
out, ones = torch.empty(batch, heads, 512, **floats), torch.ones_like(lengths)


def step() -> None:
    append(token, ones)
    mla.decode(q, near, near_layout, extra=(far, far_layout), softmax_scale=0.135, out=out)


run = step
if device == "cuda":
    mla.warmup(q, near, near_layout, extra=(far, far_layout))  # compiles outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay


def expected(q: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """For one request, in float64, from its tokens as they came."""
    keys = tokens.double()
    keys[first:-window] = mla.dequantize(mla.quantize(tokens, "mxfp4"))[first:-window]
    return (0.135 * q.double() @ keys.T).softmax(-1) @ keys[:, :512]


given = [prompt[:length] for prompt, length in zip(prompts, prompt_lengths, strict=True)]
for _ in range(6):
    q.normal_(), token.normal_()  # in a model, its projections
    run()
    given = [torch.cat(parts) for parts in zip(given, token, strict=True)]
    error = max(map(testing.relative_error, out, map(expected, q, given)))
    print(f"near {near_layout.lengths.tolist()}, far {far_layout.lengths.tolist()}: error {error:.1e}")
    assert error <= testing.TOLERANCE
