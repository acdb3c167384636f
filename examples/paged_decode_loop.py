"""A decode loop over a paged fp8 cache. On a GPU, one CUDA graph serves every step."""

import torch

import mixed_mla as mla
from mixed_mla import reference, testing

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, heads, page_size, pages_each = 4, 16, 64, 8
floats = {"dtype": torch.bfloat16, "device": device}

cache = mla.KVCache.empty(batch * pages_each, page_size, "fp8", scale=6 / 448, device=device)
table = torch.randperm(batch * pages_each, device=device).view(batch, pages_each)
lengths = torch.tensor([300, 17, 0, 126], device=device)
layout = mla.Paged(table, lengths)  # it reads both tensors anew at each call


def slots_of(positions: torch.Tensor) -> torch.Tensor:
    return table.gather(1, positions // page_size) * page_size + positions % page_size


positions = torch.arange(300, device=device).expand(batch, -1)
prompts = torch.randn(batch, 300, 576, **floats)
mla.append(cache, prompts, slots_of(positions).where(positions < lengths[:, None], -1))  # -1 is padding

q, token = torch.randn(batch, heads, 576, **floats), torch.randn(batch, 1, 576, **floats)
out = torch.empty(batch, heads, 512, **floats)


def step() -> None:
    slots = slots_of(lengths[:, None])
    lengths.add_(1)  # the layout counts the new token
    mla.decode(q, cache, layout, softmax_scale=0.135, new=(token, slots), out=out)


run = step
if device == "cuda":
    mla.warmup(q, cache, layout)  # compiles outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay

for _ in range(5):
    q.normal_(), token.normal_()  # in a model, its projections
    run()
    want, _ = reference.decode(q, cache, layout, softmax_scale=0.135)
    error = testing.relative_error(out, want)
    print(f"lengths {lengths.tolist()}: error {error:.1e}")
    assert error <= testing.TOLERANCE
