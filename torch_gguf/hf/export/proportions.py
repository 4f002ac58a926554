"""The proportions and patterns of layers that llama.cpp takes for granted, architecture by architecture.

Each check yields what a file departs from, in words that complete "it ...".
"""

from collections.abc import Callable, Iterator

import torch

from torch_gguf.hf.architectures.settings import Contents

DELTA_NETWORKS = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
_PATTERN = "attention.sliding_window_pattern"


def _layers(file: Contents) -> int:
    return file.get("block_count", int) - file.get("nextn_predict_layers", int, 0)


def _window(file: Contents) -> Iterator[str]:
    is_used = not file.is_list(_PATTERN) or any(file.list_of(_PATTERN, int))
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
    if layers - shared < 2:
        yield "needs two layers with keys of their own"
    elif shared and file.is_list(_PATTERN) and file.per_layer(_PATTERN, layers)[-shared - 2 : -shared] != [1, 0]:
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


def _windows_by_depth(file: Contents) -> Iterator[str]:
    if bool(file.optional("attention.sliding_window", int)) != (_layers(file) == 64):
        yield "applies a window if the model has 64 layers, and only then"


def _every_fourth_global(file: Contents) -> Iterator[str]:
    layers = _layers(file)
    if file.is_list(_PATTERN) and file.per_layer(_PATTERN, layers) != [(layer + 1) % 4 > 0 for layer in range(layers)]:
        yield "leaves RoPE out of every 4th layer, so those must be the ones without a window"


def _some_window(file: Contents) -> Iterator[str]:
    if not file.optional("attention.sliding_window", int) or not any(file.per_layer(_PATTERN, _layers(file), 1)):
        yield "needs a layer with a window"


def _only_experts(file: Contents) -> Iterator[str]:
    if file.get("leading_dense_block_count", int, 0):
        yield "needs experts in every layer"


def _whole_queries(file: Contents) -> Iterator[str]:
    if file.has("blk.{}.attn_q_a.weight"):
        yield "computes no queries through a q_lora_rank"


def _indexer_for_each_group(file: Contents) -> Iterator[str]:
    if file.get("attention.indexer.head_count", int) != file.get("attention.head_count_kv", int):
        yield "needs one head of the indexer for each key-value head"


CHECKS: tuple[tuple[tuple[str, ...], Callable[[Contents], Iterator[str]]], ...] = (
    (("llama", "mistral3", "phi3", "starcoder2"), _window),
    (("command-r", "cohere2", "nomic-bert", "olmoe", "exaone4", "eurobert", "bailingmoe2"), _even_heads),
    (("olmoe", "dots1"), _no_grouped_queries),
    (("command-r",), _norms_by_depth),
    (("smollm3", "llama4"), _every_fourth_unrotated),
    (("olmo2",), _one_rope_base),
    (("llama4",), _llama4),
    (DELTA_NETWORKS, _square_delta_heads),
    (("qwen4exp",), _ngram_width),
    (("mamba", "granitehybrid", "jamba"), _twice_as_wide),
    (("deepseek2", "glm-dsa", "deepseek32", "mistral4"), _latent_attention),
    (("deepseek2",), _deepseek2),
    (("deepseek2", "deepseek32", "glm4moe", "glm-dsa", "glm5-next"), _shared_expert),
    (("mistral4", "dots1", "exaone-moe", "kimi-linear", "hy_v3"), _shared_expert),
    (("exaone4",), _windows_by_depth),
    (("afmoe",), _every_fourth_global),
    (("lfm3", "exaone-moe", "beam"), _some_window),
    (("mellum",), _only_experts),
    (("kimi-linear",), _whole_queries),
    (("minimax-m3",), _indexer_for_each_group),
    (("gemma3n", "gemma4"), _borrowed_keys),
    (("gemma3n",), _gemma3n),
    (("t5",), _decoder_depth),
    (("qwen3", "qwen3vl"), _several_classes),
)
