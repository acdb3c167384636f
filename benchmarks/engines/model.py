"""A DeepSeek-V3 or V3.2 of random weights, on disk. With an engine's dummy weights any attention passes."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

VOCABULARY, QUERY_RANK, INDEX_HEADS, INDEX_WIDTH = 4096, 768, 64, 128


@dataclass(frozen=True)
class Model:
    """Every feed-forward layer is dense, and one MTP layer follows the last."""

    heads: int
    layers: int
    hidden: int = 2048
    inner: int = 4096
    topk: int = 0  # tokens that a query sees, as in V3.2; 0 for all
    latent: int = 512
    rotary: int = 64

    @property
    def name(self) -> str:
        token = f"t{self.latent}x{self.rotary}"
        return f"h{self.heads}-l{self.layers}-{self.hidden}x{self.inner}-k{self.topk}-{token}"

    @property
    def usual(self) -> bool:
        """Whether its tokens have DeepSeek's widths, which are all that FlashMLA takes."""
        return (self.latent, self.rotary) == (512, 64)

    def config(self) -> dict[str, object]:
        version = "32" if self.topk else "3"
        indexer = {"index_topk": self.topk, "index_n_heads": INDEX_HEADS, "index_head_dim": INDEX_WIDTH}
        return (indexer if self.topk else {}) | {
            "architectures": [f"DeepseekV{version}ForCausalLM"],
            "model_type": f"deepseek_v{version}",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": 1,
            "first_k_dense_replace": self.layers + 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "q_lora_rank": QUERY_RANK,
            "kv_lora_rank": self.latent,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": self.rotary,
            "v_head_dim": 128,
            "max_position_embeddings": 16384,
        }

    def weights(self) -> dict[str, torch.Tensor]:
        device, hidden, heads = "cuda" if torch.cuda.is_available() else "cpu", self.hidden, self.heads
        generator, weights = torch.Generator(device).manual_seed(0), {}

        def matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
            values = torch.randn(rows, columns, device=device, generator=generator) * gain / columns**0.5
            weights[f"{name}.weight"] = values.bfloat16().cpu()

        def norm(name: str, width: int) -> None:
            weights[f"{name}.weight"] = torch.ones(width, dtype=torch.bfloat16)

        for index in range(self.layers + 1):
            layer = f"model.layers.{index}"
            attention = f"{layer}.self_attn"
            matrix(f"{attention}.q_a_proj", QUERY_RANK, hidden)
            # Its gain gives the scores a deviation of 2.
            matrix(f"{attention}.q_b_proj", heads * (128 + self.rotary), QUERY_RANK, gain=2.0)
            matrix(f"{attention}.kv_a_proj_with_mqa", self.latent + self.rotary, hidden)
            matrix(f"{attention}.kv_b_proj", heads * 256, self.latent)
            matrix(f"{attention}.o_proj", hidden, heads * 128)
            matrix(f"{layer}.mlp.gate_proj", self.inner, hidden)
            matrix(f"{layer}.mlp.up_proj", self.inner, hidden)
            matrix(f"{layer}.mlp.down_proj", hidden, self.inner, gain=0.5)
            norm(f"{attention}.q_a_layernorm", QUERY_RANK)
            norm(f"{attention}.kv_a_layernorm", self.latent)
            norm(f"{layer}.input_layernorm", hidden)
            norm(f"{layer}.post_attention_layernorm", hidden)
            if self.topk:
                matrix(f"{attention}.indexer.wq_b", INDEX_HEADS * INDEX_WIDTH, QUERY_RANK)
                matrix(f"{attention}.indexer.wk", INDEX_WIDTH, hidden)
                matrix(f"{attention}.indexer.weights_proj", INDEX_HEADS, hidden)
                norm(f"{attention}.indexer.k_norm", INDEX_WIDTH)
                weights[f"{attention}.indexer.k_norm.bias"] = torch.zeros(INDEX_WIDTH, dtype=torch.bfloat16)
        matrix(f"{layer}.eh_proj", hidden, 2 * hidden)
        for name in f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.shared_head.norm", "model.norm":
            norm(name, hidden)
        for name in f"{layer}.embed_tokens", "model.embed_tokens":
            matrix(name, VOCABULARY, hidden, gain=hidden**0.5)
        for name in f"{layer}.shared_head.head", "lm_head":
            matrix(name, VOCABULARY, hidden, gain=3.0)
        return weights

    def write(self, parent: Path) -> Path:
        """Returns its folder, which appears only once it is whole."""
        if not (folder := parent / self.name).exists():
            (partial := parent / f"{self.name}.partial").mkdir(parents=True, exist_ok=True)
            (partial / "config.json").write_text(json.dumps(self.config()))
            save_file(self.weights(), partial / "model.safetensors", {"format": "pt"})
            partial.rename(folder)
        return folder
