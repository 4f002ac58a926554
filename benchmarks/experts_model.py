"""Writes a model for timing: Qwen3-30B-A3B's layers, with random weights in about the formats of its Q4_K_M file."""

import argparse
from pathlib import Path

import torch

from torch_gguf import GGUFTensor, save_file
from torch_gguf.formats import FORMATS

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, CHOSEN, EXPERT_WIDTH, VOCABULARY = 2048, 32, 4, 128, 128, 8, 768, 151936
SCALES = {"Q4_K": {"d": 1e-4, "dmin": 7.5e-4}, "Q6_K": {"d": 1.5e-5}}  # for a mean of 0 and a deviation near 0.02


def random_weight(name: str, *shape: int, gain: float = 1) -> GGUFTensor:
    format = FORMATS[name]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // format.block_size, format.block_bytes), dtype=torch.uint8)
    for field, scale in SCALES[name].items():
        blocks[..., format.fields[field]] = torch.tensor([gain * scale], dtype=torch.float16).view(torch.uint8)
    return GGUFTensor.from_blocks(blocks.flatten(-2), format)


def layer(sensitive: str) -> dict[str, torch.Tensor]:
    return {
        "attn_norm": torch.ones(HIDDEN),
        "attn_q": random_weight("Q4_K", HEADS * HEAD_SIZE, HIDDEN),
        "attn_k": random_weight("Q4_K", KV_HEADS * HEAD_SIZE, HIDDEN),
        "attn_v": random_weight(sensitive, KV_HEADS * HEAD_SIZE, HIDDEN),
        "attn_q_norm": torch.ones(HEAD_SIZE),
        "attn_k_norm": torch.ones(HEAD_SIZE),
        "attn_output": random_weight("Q4_K", HIDDEN, HEADS * HEAD_SIZE),
        "ffn_norm": torch.ones(HIDDEN),
        "ffn_gate_inp": 0.02 * torch.randn(EXPERTS, HIDDEN),
        "ffn_gate_exps": random_weight("Q4_K", EXPERTS, EXPERT_WIDTH, HIDDEN),
        "ffn_up_exps": random_weight("Q4_K", EXPERTS, EXPERT_WIDTH, HIDDEN),
        "ffn_down_exps": random_weight(sensitive, EXPERTS, HIDDEN, EXPERT_WIDTH),
    }


def write(path: Path, layers: int) -> None:
    torch.manual_seed(0)
    # A large embedding keeps the tokens distinct in every layer, so that they spread over the experts as real ones do.
    embedding = random_weight("Q4_K", VOCABULARY, HIDDEN, gain=200)
    tensors = {"token_embd": embedding, "output_norm": torch.ones(HIDDEN)}
    tensors["output"] = random_weight("Q6_K", VOCABULARY, HIDDEN)
    for index in range(layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer("Q4_K" if index % 2 else "Q6_K").items()}
    keys = {
        "block_count": layers,
        "context_length": 40960,
        "embedding_length": HIDDEN,
        "feed_forward_length": 6144,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "vocab_size": VOCABULARY,
    }
    metadata = {"general.architecture": "qwen3moe", "tokenizer.ggml.model": "none"}
    metadata |= {f"qwen3moe.{key}": value for key, value in keys.items()}
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, path, metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=12, help="of 390 MB each; the real model has 48. Default: 12")
    options = parser.parse_args()
    write(options.out, options.layers)


if __name__ == "__main__":
    main()
