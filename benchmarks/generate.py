"""Tokens a second of `generate`, stock and in each format. Needs a GPU with 40 GB.

The model has DeepSeek-V2-Lite's attention and depth, dense feed-forward layers and random weights.
"""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config

from mixed_mla.integrations.transformers import disable, enable

SHAPES = (1, 1024), (16, 8192)  # batch, tokens of prompt
STEPS = 24


def run(model: Any, batch: int, prompt: int) -> tuple[float, int]:
    """Tokens a second after the prompt and two more steps, and the bytes that a token takes in a layer."""
    times = []

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        return scores

    ids = torch.randint(model.config.vocab_size, (batch, prompt), device="cuda")
    result = model.generate(
        ids, max_new_tokens=STEPS + 3, logits_processor=[clock], return_dict_in_generate=True
    )
    layer = result.past_key_values.layers[0]
    if hasattr(layer, "kv"):
        rows = [x[0, 0] for x in (layer.kv.data, layer.kv.scales) if x is not None and x.ndim == 3]
    else:
        rows = [x[0, 0, 0] for x in (layer.keys, layer.values)]
    return batch * STEPS / (times[-1] - times[2]), sum(row.nbytes for row in rows)


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would have the stock model plan anew at every length
    config = DeepseekV2Config(
        hidden_size=2048, intermediate_size=10944, num_hidden_layers=27, first_k_dense_replace=27,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None, max_position_embeddings=16384,
        eos_token_id=None,
    )  # fmt: skip
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(torch.cuda.get_device_name(), "| tokens a second at", *SHAPES, "| bytes")
    for format in None, "bf16", "fp8", "fp8_block", "mxfp4":
        enable(model, format) if format else disable(model)
        speeds, sizes = zip(*(run(model, *shape) for shape in SHAPES), strict=True)
        print(f"{format or 'stock':10}", *(f"{speed:8.1f}" for speed in speeds), f"{sizes[0]:6}")


if __name__ == "__main__":
    main()
