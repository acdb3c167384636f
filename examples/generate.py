"""`generate` over an fp8 latent cache: `python generate.py deepseek-ai/DeepSeek-V2-Lite`.

With no name it uses a tiny model of random weights, which needs no download.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config

from mixed_mla.integrations.transformers import enable

device = "cuda" if torch.cuda.is_available() else "cpu"
if name := next(iter(sys.argv[1:]), None):
    model = AutoModelForCausalLM.from_pretrained(name, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids, show = tokenizer("The floor of a decode step is", return_tensors="pt").input_ids, tokenizer.decode
else:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = DeepseekV3Config(vocab_size=100, num_hidden_layers=2, eos_token_id=None, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    ids, show = torch.randint(100, (1, 20)), torch.Tensor.tolist

enable(model, "fp8")
print(show(model.generate(ids.to(device), max_new_tokens=16)[0]))
