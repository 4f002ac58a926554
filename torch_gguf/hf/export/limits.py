"""What llama.cpp cannot load or compute, although a file can say it.

Its code for an architecture fits the released models, and hard-codes what they share.
"""

import re
from collections.abc import Callable, Iterator

import torch

from torch_gguf.hf.architectures.settings import Contents

_LLAMAS = ("llama", "mistral3", "granite", "granitemoe", "granite_swa")
_DELTA_NETWORKS = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
_NEMOTRONS = ("nemotron_h", "nemotron_h_moe")
_MAMBAS = ("mamba", "mamba2", "granitehybrid", *_NEMOTRONS)
_HYBRIDS = (*_DELTA_NETWORKS, *_NEMOTRONS, "lfm2", "lfm2moe", "glm5-next")
_WITH_BIASES = ("phi2", "starcoder2", "gpt2", "gptneox", "bloom", "bert", "nomic-bert")
_MAY_HAVE_BIASES = (*_WITH_BIASES, *_LLAMAS, "granitehybrid", "nemotron", "nemotron_h")
_WITH_ONE_PROJECTION = ("qwen3", "lfm2", "lfm2moe")

# These architectures do not take the embedding for a missing head, so a tied model's file holds it twice.
NEED_A_HEAD = (
    *("qwen2moe", "phi2", "gpt-oss", "deepseek4", "glm5-next", "minimax-m2"),
    *("olmo2", "olmoe", "nemotron", "stablelm", "gptneox"),
)
# Tensors that only some architectures read. A file is refused if one is left over.
_READ_ONLY_BY = {
    r"blk\.\d+\.attn_output\.bias": (*_MAY_HAVE_BIASES, "gpt-oss", "nemotron_h_moe"),
    r"blk\.\d+\.ffn_(up|down)(_shexp)?\.bias": _MAY_HAVE_BIASES,
    r"blk\.\d+\.(ssm_in|shortconv\.conv)\.bias": (),
    r"rope_freqs\.weight": (*_LLAMAS, "granitehybrid", "llama4", "gemma4"),
    r"rope_factors_\w+\.weight": (*_LLAMAS, "phi3"),
    r"dense_2\.weight": (*_WITH_ONE_PROJECTION, "gemma-embedding"),
    r"dense_2\.bias": _WITH_ONE_PROJECTION,
    r"dense_3\.weight": ("gemma-embedding",),
    r"dense_3\.bias": (),
}
_ALWAYS_TIED = ("gemma", "gemma2", "command-r", "cohere2")
_REQUIRED_BY = {
    "blk.{}.attn_output.bias": ("starcoder2", "gptneox", "gpt-oss"),
    "blk.{}.exp_probs_b.bias": ("lfm2moe",),
}
# Keys that it ignores, or takes with one value only. The value is what it computes with.
_HARD_CODED: dict[str, dict[str, float | str]] = {
    "olmoe": {"attention.clamp_kqv": 0.0},
    "lfm2moe": {"expert_weights_scale": 1.0, "expert_weights_norm": True},
    "granitemoe": {"rope.scaling.finetuned": True},
    "llama4": {"attention.chunk_size": 8192},
    "gemma3n": {"altup.num_inputs": 4, "altup.active_idx": 0, "final_logit_softcapping": 30.0},
    "glm5-next": {"hyper_connection.count": 4},
    "deepseek4": {"hyper_connection.count": 4, "expert_gating_func": 4},
}
_YARN = {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}


def obstacles(name: str, file: Contents) -> Iterator[str]:
    """What keeps llama.cpp from running a file of this architecture as its model. Each completes "it ..."."""
    yield from _tensors(name, file)
    yield from _keys(name, file)
    for names, check in _CHECKS:
        if name in names:
            yield from check(file)


def toy_shape(name: str, file: Contents) -> str | None:
    """What stops llama.cpp at once, in a shape that only a test's random model has. It completes "llama.cpp ..."."""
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
        fixed |= {} if name == "mistral3" else _YARN
        # No gpt-oss truncates. llama.cpp does, in every file of it, which moves a few frequencies a little.
        fixed |= {} if name == "gpt-oss" else {"rope.scaling.yarn_truncate": True}
    for key, value in fixed.items():
        if (own := file.get(key, type(value), value)) != value:
            yield f"computes with {key}={value}, where the model has {own}"


def _layers(file: Contents) -> int:
    return file.get("block_count", int) - file.get("nextn_predict_layers", int, 0)


def _window(file: Contents) -> Iterator[str]:
    pattern = "attention.sliding_window_pattern"
    is_used = not file.is_list(pattern) or any(file.list_of(pattern, int))
    if is_used and 0 < (window := file.get("attention.sliding_window", int, 0)) < file.get("context_length", int):
        yield f"ignores the attention window of {window} tokens"


def _even_heads(file: Contents) -> Iterator[str]:
    width, heads = file.get("embedding_length", int), file.get("attention.head_count", int)
    if heads * file.get("attention.key_length", int, width // heads) != width:
        yield "needs heads that are together as wide as the model"


def _no_grouped_queries(file: Contents) -> Iterator[str]:
    heads = file.get("attention.head_count", int)
    if file.get("attention.head_count_kv", int, heads) != heads:
        yield "needs as many key-value heads as query heads"


def _norms_by_depth(file: Contents) -> Iterator[str]:
    if file.has("blk.{}.attn_q_norm.weight") != (_layers(file) >= 64):
        yield "normalizes queries and keys if the model has 64 layers or more, and only then"


def _every_fourth_unrotated(file: Contents) -> Iterator[str]:
    layers = _layers(file)
    period = layers if file.optional("attention.sliding_window", int) == 0 else 4
    expected = [int((layer + 1) % period != 0) for layer in range(layers)]
    if file.is_list("attention.rope_pattern") and file.per_layer("attention.rope_pattern", layers) != expected:
        yield f"leaves RoPE out of every {period}th layer, and of no other"


def _one_rope_base(file: Contents) -> Iterator[str]:
    base = file.get("rope.freq_base", float, 10000.0)
    if file.get("rope.freq_base_swa", float, base) != base:
        yield "uses one rope_theta for all layers"


def _llama4(file: Contents) -> Iterator[str]:
    if not (experts := file.get("expert_count", int, 0)):
        yield "needs experts"
    if file.get("use_qk_norm", bool, experts != 128) != (experts != 128):
        yield "normalizes queries and keys unless the model has 128 experts, and only then"


def _square_delta_heads(file: Contents) -> Iterator[str]:
    if file.get("ssm.inner_size", int) != file.get("ssm.state_size", int) * file.get("ssm.time_step_rank", int):
        yield "needs linear_key_head_dim and linear_value_head_dim to be equal"


def _ngram_width(file: Contents) -> Iterator[str]:
    width = file.get("embedding_length", int)
    if any(tensor.shape[-1] != width for name, tensor in file.tensors.items() if name.endswith(".ple_key.weight")):
        yield "needs ple_embed_dim to be the model's width"


def _twice_as_wide(file: Contents) -> Iterator[str]:
    if file.get("ssm.inner_size", int) != 2 * file.get("embedding_length", int):
        yield "needs Mamba layers that are twice as wide as the model"


def _latent_attention(file: Contents) -> Iterator[str]:
    is_scaled = file.get("rope.scaling.factor", float, 1.0) not in (0, 1)
    if is_scaled and not file.optional("rope.scaling.yarn_log_multiplier", float):
        yield "scales this RoPE only by YaRN, with mscale and mscale_all_dim equal"


def _deepseek2(file: Contents) -> Iterator[str]:
    if file.get("expert_gating_func", int, 0) == 1 and file.get("expert_group_count", int, 1) > 1:
        yield "ranks groups of experts by their best two, where DeepSeek V2 goes by the best"
    if _layers(file) in (26, 27) and file.has("blk.{}.attn_q_a.weight"):
        yield "takes a model of this depth for V2-Lite, which has no q_lora_rank"


def _shared_expert(file: Contents) -> Iterator[str]:
    if file.has("blk.{}.ffn_gate_inp.weight") and not file.has("blk.{}.ffn_up_shexp.weight"):
        yield "needs a shared expert"


def _borrowed_keys(file: Contents) -> Iterator[str]:
    layers, shared = _layers(file), int(file.get("attention.shared_kv_layers", float, 0.0))
    pattern = "attention.sliding_window_pattern"
    if layers - shared < 2:
        yield "needs two layers with keys of their own"
    elif shared and file.is_list(pattern) and file.per_layer(pattern, layers)[-shared - 2 : -shared] != [1, 0]:
        yield "needs the last two layers with keys of their own to be one with a window and one without"


def _gemma3n(file: Contents) -> Iterator[str]:
    layers = _layers(file)
    if file.get("attention.shared_kv_layers", float, 0.0) != max(layers - 20, 0):
        yield "gives keys of their own to the first 20 layers, and to no other"
    shares = torch.special.ndtr(torch.tensor(file.list_of("activation_sparsity_scale", float)[:layers]))
    if not torch.allclose(shares, 0.95 * (torch.arange(layers) < 10), atol=1e-4):
        yield "makes the first 10 layers 95% sparse, and no other"
    if len(set(file.per_layer("feed_forward_length", layers))) > 1:
        yield "needs MLPs of one width"
    if file.rows("per_layer_token_embd.weight", 0) != file.rows("token_embd.weight", 0):
        yield "needs one per-layer input for each token"


def _decoder_depth(file: Contents) -> Iterator[str]:
    if file.get("decoder_block_count", int, 0) > _layers(file):
        yield "needs a decoder that is no deeper than the encoder"


def _several_classes(file: Contents) -> Iterator[str]:
    if file.rows("cls.output.weight", 2) == 1:
        yield "takes a softmax over the classes, and so scores every text 1 if there is one"


_CHECKS: tuple[tuple[tuple[str, ...], Callable[[Contents], Iterator[str]]], ...] = (
    (("llama", "mistral3", "phi3", "starcoder2"), _window),
    (("command-r", "cohere2", "nomic-bert", "olmoe"), _even_heads),
    (("olmoe",), _no_grouped_queries),
    (("command-r",), _norms_by_depth),
    (("smollm3", "llama4"), _every_fourth_unrotated),
    (("olmo2",), _one_rope_base),
    (("llama4",), _llama4),
    (_DELTA_NETWORKS, _square_delta_heads),
    (("qwen4exp",), _ngram_width),
    (("mamba", "granitehybrid"), _twice_as_wide),
    (("deepseek2", "glm-dsa"), _latent_attention),
    (("deepseek2",), _deepseek2),
    (("deepseek2", "glm4moe", "glm-dsa", "glm5-next"), _shared_expert),
    (("gemma3n", "gemma4"), _borrowed_keys),
    (("gemma3n",), _gemma3n),
    (("t5",), _decoder_depth),
    (("qwen3", "qwen3vl"), _several_classes),
)
