"""Llama-shaped models with random weights, made on the GPU: packed, dense, or on torch's int4 kernel."""

import time
from collections.abc import Callable
from typing import Any

import torch
from gpu_timing import random_blocks
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import torch_gguf as tg

NEW_TOKENS, PROMPT = 128, 512  # llama-bench's

LLAMA_2_7B = {"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": 32}
LLAMA_3_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}

MakeLinear = Callable[[str, int, int], nn.Module]  # from a name, rows and columns


class Int4Linear(nn.Module):
    """`torch._weight_int4pack_mm` with groups of 32, which is Q4_1's layout."""

    def __init__(self, name: str, rows: int, columns: int) -> None:
        super().__init__()
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device="cuda")
        self.codes = nn.Buffer(torch._convert_weight_to_int4pack(codes, 8))
        self.scales = nn.Buffer(torch.randn(columns // 32, rows, 2, dtype=torch.bfloat16, device="cuda") * 0.004)

    def forward(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, 32, self.scales).unflatten(0, x.shape[:-1])


def dense_linear(name: str, rows: int, columns: int) -> nn.Module:
    return nn.Linear(columns, rows, bias=False, device="cuda", dtype=torch.bfloat16)


def _packed_linear(format: str, rows: int, columns: int) -> nn.Module:
    blocks = random_blocks(format, rows, columns)
    return tg.QuantLinear.from_weight(tg.GGUFTensor.from_blocks(blocks, format, dtype=torch.bfloat16, precision="fast"))


def q4_0_linear(name: str, rows: int, columns: int) -> nn.Module:
    return _packed_linear("Q6_K" if name == "lm_head" else "Q4_0", rows, columns)


def q4_k_m_linear(name: str, rows: int, columns: int) -> nn.Module:
    """llama.cpp's mix: Q6_K for the head, and for V and the down projection in half of the layers."""
    wider = name == "lm_head"
    if name.endswith(("v_proj", "down_proj")):
        layer = int(name.split(".")[2])
        wider = layer < 4 or layer >= 28 or layer % 3 == 0
    return _packed_linear("Q6_K" if wider else "Q4_K", rows, columns)


def build(shape: dict[str, int], make_linear: MakeLinear) -> Any:
    config = LlamaConfig(hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, eos_token_id=None, **shape)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    with torch.device("cuda"):
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                model.set_submodule(name, make_linear(name, *module.weight.shape))
            elif isinstance(module, nn.Embedding):
                module.weight = nn.Parameter(torch.randn(module.weight.shape, dtype=torch.bfloat16))
            elif name.endswith("norm"):
                module.weight = nn.Parameter(torch.ones(module.weight.shape, dtype=torch.bfloat16))
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return tg.compile(model.eval().requires_grad_(False))


def _rate(tokens: int, work: Callable[[], object]) -> float:
    """By the host's clock, in the median of five runs after a warm-up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return tokens / sorted(times[1:])[2]


def decode_rate(model: Any) -> float:
    """Of the whole call of `generate`, which includes an eager pass over a prompt of one token."""
    ids = torch.ones(1, 1, dtype=torch.long, device="cuda")
    return _rate(NEW_TOKENS, lambda: model.generate(ids, attention_mask=ids, max_new_tokens=NEW_TOKENS))


@torch.no_grad()
def prompt_rate(model: Any) -> float:
    ids = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")
    return _rate(PROMPT, lambda: model(ids, logits_to_keep=1))
