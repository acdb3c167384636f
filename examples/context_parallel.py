"""Context-parallel decode: `torchrun --standalone --nproc-per-node 2 context_parallel.py`.

It uses NCCL where there is a GPU for each process, and Gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

import mixed_mla as mla
from mixed_mla import distributed, testing

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank makes the same request, so that the result can be checked
latents = torch.randn(1000, 576).to(device, torch.bfloat16)
q = torch.randn(1, 2, 16, 576).to(device, torch.bfloat16)  # two new tokens, masked by global position


def whole(tokens: torch.Tensor) -> tuple[mla.KVCache, mla.Ragged]:
    return mla.quantize(tokens, "fp8", scale=6 / 448), mla.Ragged(
        torch.tensor([0, len(tokens)], device=device)
    )


total = torch.tensor([len(latents)], device=device)
out = distributed.decode(
    q, *whole(latents[rank::ranks]), softmax_scale=0.135, total_lengths=total, interleave=1
)

error = testing.relative_error(out, mla.decode(q, *whole(latents), softmax_scale=0.135))
print(f"rank {rank} of {ranks}: {error:.1e} from one process's result")
assert error <= testing.TOLERANCE
dist.destroy_process_group()
