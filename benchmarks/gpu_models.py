"""Files of popular shapes with random weights, loaded as a user would load them, and what they are timed at."""

import atexit
import functools
import gc
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from gpu_timing import DEVICE, TINY, random_blocks
from torch import Tensor, nn

import torch_gguf as tg
from torch_gguf.cli import bench
from torch_gguf.cli.llama_bench import Peer, Test

NEW_TOKENS, PROMPT = (3, 5) if TINY else (128, 512)  # llama-bench's
LORA_TOKENS = 5 if TINY else 2048
RUNS = 1 if TINY else 4  # The first compiles the kernels.


class Shape(NamedTuple):
    vocabulary: int
    inner: int
    key_heads: int
    heads: int = 32
    layers: int = 32
    head_size: int = 128


LLAMA_2_7B = Shape(64, 256, 2, heads=2, layers=1) if TINY else Shape(32000, 11008, 32)
LLAMA_3_8B = Shape(64, 256, 1, heads=2, layers=1) if TINY else Shape(128256, 14336, 8)
LLAMA_3_1B = LLAMA_3_8B if TINY else Shape(128256, 8192, 8, layers=16, head_size=64)

# Each family's type in transformers, its sizes in the order of `SIZES`, and its other settings.
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
SIZES += "num_attention_heads", "num_key_value_heads", "head_dim"
MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
FAMILIES = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (248320, 1024, 3584, 24, 8, 2, 256),
        {"linear_num_value_heads": 16, "rope_parameters": MROPE},
    ),
    "Gemma 3 1B": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
}

Mix = Callable[[str, int], str]  # a matrix's format, by its stem and its layer


def q4_0(stem: str, layer: int) -> str:
    return "Q6_K" if stem == "output" else "Q4_0"


def q4_k_m(stem: str, layer: int) -> str:
    """llama.cpp's mix: Q6_K for the head, and for V and the down projection in half of the layers."""
    is_wider = stem in ("attn_v", "ffn_down") and (layer < 4 or layer >= 28 or layer % 3 == 0)
    return "Q6_K" if is_wider or stem == "output" else "Q4_K"


def write(path: Path, shape: Shape, mix: Mix) -> None:
    @functools.cache
    def matrix(format: str, rows: int, columns: int) -> Tensor:
        return tg.GGUFTensor.from_blocks(random_blocks(format, rows, columns).cpu(), format)

    width, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    sizes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    sizes |= {"ffn_gate": (shape.inner, width), "ffn_up": (shape.inner, width), "ffn_down": (width, shape.inner)}
    tensors = {stem: matrix(mix(stem, 0), shape.vocabulary, width) for stem in ("token_embd", "output")}
    tensors["output_norm"] = torch.ones(width)
    for layer in range(shape.layers):
        tensors |= {f"blk.{layer}.{stem}": matrix(mix(stem, layer), *size) for stem, size in sizes.items()}
        tensors |= {f"blk.{layer}.{stem}_norm": torch.ones(width) for stem in ("attn", "ffn")}
    settings = {
        "block_count": shape.layers,
        "context_length": 16384,
        "embedding_length": width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "vocab_size": shape.vocabulary,
    }
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    metadata |= {f"llama.{key}": value for key, value in settings.items()}
    tg.save_file({f"{stem}.weight": tensor for stem, tensor in tensors.items()}, path, metadata)


def write_family(path: Path, name: str) -> None:
    """Quantizes a newly initialized model to Q4_K_M."""
    kind, sizes, settings = FAMILIES[name]
    settings = dict(zip(SIZES, sizes, strict=True), **settings, max_position_embeddings=32768, tie_word_embeddings=True)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    tg.save_model(model, path, preset="Q4_K_M")


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def new_file(write_to: Callable[[Path], None]) -> Path:
    """It lasts as long as the process."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    write_to(path := Path(folder, "model.gguf"))
    return path


def llama_file(shape: Shape, mix: Mix) -> Path:
    return new_file(functools.partial(write, shape=shape, mix=mix))


def load(path: Path) -> tuple[Any, float]:
    """The model, and the seconds that it took to reach the GPU."""
    start = _now()
    model = tg.from_pretrained(path, device_map=DEVICE, dtype=torch.bfloat16 if TINY else None)
    loading = _now() - start
    model.generation_config.eos_token_id = None
    return tg.compile(model), loading  # so that an eager step is an error, and not a slow figure


class Int4Linear(nn.Module):
    """`torch._weight_int4pack_mm` with groups of 32, which is Q4_1's layout."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.out_features, self.in_features = rows, columns
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=DEVICE)
        self.codes = nn.Buffer(torch._convert_weight_to_int4pack(codes, 8))
        self.scales = nn.Buffer(torch.randn(columns // 32, rows, 2, dtype=torch.bfloat16, device=DEVICE) * 0.004)

    def forward(self, x: Tensor) -> Tensor:
        out = torch._weight_int4pack_mm(x.flatten(0, -2).bfloat16(), self.codes, 32, self.scales)
        return out.unflatten(0, x.shape[:-1]).to(x.dtype)


def dense_linear(rows: int, columns: int) -> nn.Module:
    return nn.Linear(columns, rows, bias=False, device=DEVICE, dtype=torch.bfloat16).requires_grad_(False)


def replace_linears(model: Any, make: Callable[[int, int], nn.Module]) -> None:
    """The fused layers and the graph stay, so that only the matmuls differ."""
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        old = model.get_submodule(name)
        model.set_submodule(name, make(old.out_features, old.in_features))


def _median(measure: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
    runs = [measure() for _ in range(RUNS)]
    return tuple(map(statistics.median, zip(*runs[RUNS > 1 :], strict=True)))


def _seconds(work: Callable[[], object]) -> float:
    def measure() -> tuple[float]:
        start = _now()
        work()
        return (_now() - start,)

    return _median(measure)[0]


def _ids(model: Any, tokens: int, batch: int = 1) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, tokens), device=DEVICE)


def decode_rate(model: Any, context: int, batch: int, **options: Any) -> tuple[float, float]:
    """Of a whole `generate` after `context` tokens, less a call that makes one token, and that call's seconds."""
    ids = _ids(model, context, batch)
    generate = functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)
    first = _seconds(functools.partial(generate, max_new_tokens=1))
    whole = _seconds(functools.partial(generate, max_new_tokens=1 + NEW_TOKENS))
    return batch * NEW_TOKENS / (whole - first), first


def bench_figures(model: Any, test: Test, peer: Peer | None) -> dict[str, float]:
    """What `torch-gguf bench` prints."""
    return bench.measure(model, test, peer, max(1, RUNS - 1))


def lora_step(model: Any) -> tuple[float, int]:
    """The seconds and the peak bytes of a step with rank 8 on all linear layers, and AdamW."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ids = _ids(model, LORA_TOKENS)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()  # the last model
    torch.cuda.reset_peak_memory_stats()
    return _seconds(step), torch.cuda.max_memory_allocated()


def recapture_with_lora(model: Any) -> tuple[int, int]:
    """Generates with batches of several sizes, so that graphs with cuBLAS calls come and go.

    Returns how many generations gave their first result again, and how much memory the later half of them took.
    """
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj"] if TINY else "all-linear", init_lora_weights=False)
    model, rounds = peft.get_peft_model(model, config).eval(), 2 if TINY else 40
    prompts, expected, reserved = [_ids(model, 4).repeat(batch, 1) for batch in ((1,) if TINY else (1, 3, 8))], {}, []
    for _ in range(rounds):
        for ids in prompts:
            found = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4 if TINY else 16)
            if not torch.equal(found, expected.setdefault(len(ids), found)):
                raise ArithmeticError("a new graph gave other tokens")
        reserved.append(torch.cuda.memory_reserved())
        torch.cuda.empty_cache()  # so that a graph which reads freed memory fails
    return rounds * len(prompts), reserved[-1] - reserved[rounds // 2]
