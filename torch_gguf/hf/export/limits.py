"""What llama.cpp cannot load or compute, although a file can say it.

Its code for an architecture fits the released models, and hard-codes what they share.
"""

import re
from collections.abc import Iterator

from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.export.proportions import CHECKS, DELTA_NETWORKS

_LLAMAS = ("llama", "mistral3", "granite", "granitemoe", "granite_swa")
_EXAONES = ("exaone", "exaone4", "exaone-moe")
_NEMOTRONS = ("nemotron_h", "nemotron_h_moe")
_MAMBAS = ("mamba", "mamba2", "granitehybrid", "jamba", *_NEMOTRONS)
_HYBRIDS = (*DELTA_NETWORKS, *_NEMOTRONS, "lfm2", "lfm2moe", "lfm3", "glm5-next", "jamba", "kimi-linear")
_WITH_BIASES = ("phi2", "starcoder2", "gpt2", "gptneox", "bloom", "bert", "nomic-bert", "starcoder", "jais2")
_MAY_HAVE_BIASES = (*_WITH_BIASES, *_LLAMAS, "granitehybrid", "nemotron", "nemotron_h")
_WITH_ONE_PROJECTION = ("qwen3", "lfm2", "lfm2moe")

# These architectures do not take the embedding for a missing head, so a tied model's file holds it twice.
NEED_A_HEAD = (
    *("qwen2moe", "phi2", "gpt-oss", "deepseek4", "glm5-next", "minimax-m2"),
    *("olmo2", "olmoe", "nemotron", "stablelm", "gptneox"),
    *("muse-glimmer", "apertus", "kimi-linear", "minimax-m3", "step35", "dots1", "exaone-moe"),
    *("mellum", "mimo2", "kolibri1", "flint", "bailingmoe2"),
)
# Tensors that only some architectures read. A file is refused if one is left over.
_READ_ONLY_BY = {
    r"blk\.\d+\.attn_output\.bias": (*_MAY_HAVE_BIASES, "gpt-oss", "nemotron_h_moe", "apertus"),
    r"blk\.\d+\.ffn_(up|down)(_shexp)?\.bias": _MAY_HAVE_BIASES,
    r"blk\.\d+\.(ssm_in|shortconv\.conv)\.bias": (),
    r"rope_freqs\.weight": (
        *_LLAMAS,
        *_EXAONES,
        "granitehybrid",
        "llama4",
        "gemma4",
        "lfm3",
        "apertus",
        "arcee",
        "step35",
    ),
    r"rope_factors_\w+\.weight": (*_LLAMAS, "phi3", "minicpm3", "apertus", "step35"),
    r"dense_2\.weight": (*_WITH_ONE_PROJECTION, "gemma-embedding"),
    r"dense_2\.bias": _WITH_ONE_PROJECTION,
    r"dense_3\.weight": ("gemma-embedding",),
    r"dense_3\.bias": (),
}
_ALWAYS_TIED = ("gemma", "gemma2", "command-r", "cohere2")
_REQUIRED_BY = {
    "blk.{}.attn_output.bias": ("starcoder2", "gptneox", "gpt-oss", "jais2"),
    "blk.{}.ffn_up.bias": ("jais2",),
    "blk.{}.attn_gate.weight": ("lfm3",),
    "blk.{}.exp_probs_b.bias": ("lfm2moe",),
}
# Keys that it ignores, or takes with one value only. The value is what it computes with.
_HARD_CODED: dict[str, dict[str, float | str]] = {
    "olmoe": {"attention.clamp_kqv": 0.0},
    "lfm2moe": {"expert_weights_scale": 1.0, "expert_weights_norm": True},
    "granitemoe": {"rope.scaling.finetuned": True},
    "llama4": {"attention.chunk_size": 8192},
    "gemma3n": {"altup.num_inputs": 4, "altup.active_idx": 0, "final_logit_softcapping": 30.0},
    "ernie4_5-moe": {"interleave_moe_layer_step": 1},
    "kimi-linear": {"expert_weights_norm": True},
    "mimo2": {"expert_weights_scale": 1.0, "expert_weights_norm": True},
    "glm5-next": {"hyper_connection.count": 4},
    "deepseek4": {"hyper_connection.count": 4, "expert_gating_func": 4},
}
_YARN = {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}


def obstacles(name: str, file: Contents) -> Iterator[str]:
    """Yields the reasons why llama.cpp would not run this file as its model. Each completes "it ..."."""
    yield from _tensors(name, file)
    yield from _keys(name, file)
    for names, check in CHECKS:
        if name in names:
            yield from check(file)


def toy_shape(name: str, file: Contents) -> str | None:
    """Says why llama.cpp would abort on a shape that only a test's model has. It completes "llama.cpp ..."."""
    widths = file.get("embedding_length_per_layer_input", int, 256), file.rows("blk.0.laurel_l.weight", 64)
    if name == "gemma3n" and widths != (256, 64):
        return "needs per-layer inputs of 256 values, and a laurel_rank of 64"
    if name in _HYBRIDS and not any(re.search(r"\.(ssm_|shortconv\.)", tensor) for tensor in file.tensors):
        return "needs a recurrent layer"
    return None


def _tensors(name: str, file: Contents) -> Iterator[str]:
    for pattern, readers in _READ_ONLY_BY.items():
        if name not in readers and (found := next(filter(re.compile(pattern).fullmatch, file.tensors), None)):
            yield f"has no place for {found}"
    if name in _ALWAYS_TIED and file.has("output.weight"):
        yield "has no place for a head that is not the embedding"
    for tensor, readers in _REQUIRED_BY.items():
        if name in readers and not file.has(tensor):
            yield f"needs {tensor.format('N')}, which the model lacks"
    if file.has("blk.{}.ssm_conv1d.weight") and name in _MAMBAS and not file.has("blk.{}.ssm_conv1d.bias"):
        yield "needs a bias in each convolution"


def _keys(name: str, file: Contents) -> Iterator[str]:
    fixed = dict(_HARD_CODED.get(name, {}))
    if file.optional("rope.scaling.type", str) == "yarn":
        fixed |= {} if name in ("mistral3", "laguna") else _YARN
        # No gpt-oss truncates. llama.cpp does, in every file of it, which moves a few frequencies a little.
        fixed |= {} if name == "gpt-oss" else {"rope.scaling.yarn_truncate": True}
    for key, value in fixed.items():
        if (own := file.get(key, type(value), value)) != value:
            yield f"computes with {key}={value}, where the model has {own}"
