"""Ollama's blobs. Its engine hard-codes some values, and its converter has names of its own."""

import base64
import contextlib
import re
from collections.abc import Callable

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.architectures.dialects.translation import Translation

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "qwen25vl": "qwen2vl", "glm4moelite": "deepseek2"}
_KEYS = {
    ".rope.global.freq_base": ".rope.freq_base",
    ".rope.local.freq_base": ".rope.freq_base_swa",
    ".rope.freq_base_local": ".rope.freq_base_swa",
    ".rope.scaling.beta_fast": ".rope.scaling.yarn_beta_fast",
    ".rope.scaling.beta_slow": ".rope.scaling.yarn_beta_slow",
    ".rope.scaling.extrapolation_factor": ".rope.scaling.yarn_ext_factor",
    ".rope.scaling.mscale_all_dim": ".rope.scaling.yarn_log_multiplier",
    ".rope.scaling_beta": ".attention.temperature_scale",
    ".rope.mrope_section": ".rope.dimension_sections",
    ".norm_top_k_prob": ".expert_weights_norm",
}
# The towers for images and sound, and the prediction layers, share the text model's blob.
OTHER_PARTS = r"(v|a|mm|mtp|model\.vision_tower)\..*"
_OTHER_KEYS = (
    r"(vision|audio|mm)\..*|(image|video|audio|vision_start|vision_end)_token_(id|index)|spatial_merge_size"
    r"|mrope_sections|rope\.mrope_interleaved|max_position_embeddings|normalize_embeddings"
)
_TOKENS, _TYPES, _PRE = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.pre"
_BYTE = 6  # a token's type

# A blob's template lies in another file, in Go's syntax. Gemma has no turn for the system, whose text opens the user's.
_GEMMA_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {%- if not (loop.previtem is defined and loop.previtem.role == 'system') %}
        {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}
    {%- endif %}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {{- '<start_of_image>' if part.type == 'image' else part.text | trim }}
    {%- endfor %}
    {{- '\\n\\n' if message.role == 'system' else '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt }}"""


def translate(file: Translation) -> None:
    name = file.architecture
    if name == "nemotron_h_omni":
        file.rename_architecture("nemotron_h_moe" if file.get(".expert_count") else "nemotron_h")
    elif name == "gemma3" and "dense.0.weight" in file.tensors:
        file.rename_architecture("gemma-embedding")
    elif name in _ARCHITECTURES:
        file.rename_architecture(_ARCHITECTURES[name])
    if repair := _REPAIRS.get(name):
        repair(file)
    file.rename_keys(_KEYS)
    _head_size(file)
    _no_space_for_gemma(file)
    if file.architecture in ("qwen2vl", "qwen3vl", "qwen3vlmoe"):
        _for_images(file)
    if file.architecture == "gemma-embedding":
        _projection_sizes(file)
    file.drop_keys(_OTHER_KEYS)
    file.drop_tensors(OTHER_PARTS)
    if isinstance(sections := file.get(".rope.dimension_sections"), list) and len(sections) == 3:
        file.set(".rope.dimension_sections", [*sections, 0])


def _head_size(file: Translation) -> None:
    for key in ("head_dim", "attention.head_dim"):
        if size := file.settings.optional(key, int):
            file.assume({".attention.key_length": size, ".attention.value_length": size})
            if file.architecture in ("llama", "llama4"):  # They rotate whole heads, whatever Ollama wrote here.
                file.set(".rope.dimension_count", size)
        file.pop(f".{key}")


def _no_space_for_gemma(file: Translation) -> None:
    """Adds the key that keeps readers from putting a space before a text, which Llama 2 wants and no Gemma does."""
    tokens = file.get(_TOKENS)
    has_its_tokens = isinstance(tokens, list) and tokens[:4] == ["<pad>", "<eos>", "<bos>", "<unk>"]
    if (has_its_tokens or file.architecture.startswith("gemma")) and file.get("tokenizer.ggml.model") == "llama":
        file.assume({"tokenizer.ggml.add_space_prefix": False})


def _for_images(file: Translation) -> None:
    """Adds the keys that Qwen's text model needs for images: multimodal RoPE's sections, and DeepStack's layers."""
    keys = file.settings
    width, heads = keys.optional("embedding_length", int), keys.optional("attention.head_count", int)
    if width and heads and file.get(".rope.dimension_sections") is None:
        angles = (keys.optional("attention.key_length", int) or width // heads) // 2
        spatial = angles * (6 if file.architecture == "qwen2vl" else 5) // 16  # the released models' shares
        released = [angles - 2 * spatial, spatial, spatial]
        file.set(".rope.dimension_sections", list(keys.list_of("mrope_sections", int, released)))
    if layers := keys.list_of("vision.deepstack_visual_indexes", int, []):
        file.assume({".n_deepstack_layers": len(layers)})


def _projection_sizes(file: Translation) -> None:
    for name in ("dense_2", "dense_3"):
        if (weight := file.tensors.get(f"{name}.weight")) is not None and weight.dim() == 2:
            file.assume({f".{name}_feat_in": weight.shape[1], f".{name}_feat_out": weight.shape[0]})


def _gemma3(file: Translation) -> None:
    own_keys = (".mm.tokens_per_image", ".vision.block_count", ".rope.global.freq_base", ".rope.local.freq_base")
    is_whole = file.get(".attention.layer_norm_rms_epsilon") and not any(map(file.get, own_keys))
    if is_whole and file.architecture == "gemma3":
        return
    # Gemma 3 has no cap, but the first converter wrote Gemma 2's.
    if file.get(".rope.global.freq_base") and file.get(".final_logit_softcapping") == 30:
        file.pop(".final_logit_softcapping")
    file.rename_keys(_KEYS)
    file.assume({".attention.layer_norm_rms_epsilon": 1e-6, ".rope.freq_base": 1e6, ".rope.freq_base_swa": 1e4})
    for key in (_TOKENS, "tokenizer.ggml.scores", _TYPES):  # The image's token has no row.
        if isinstance(values := file.get(key), list):
            file.set(key, values[: file.rows("token_embd.weight")])
    if file.architecture == "gemma-embedding":
        file.rename_tensors({"dense.0.weight": "dense_2.weight", "dense.1.weight": "dense_3.weight"})
        file.rename_tensors({"norm.weight": "output_norm.weight"})
        file.drop_keys(r"attention\.(causal|sliding_window_pattern)")
        return
    if file.settings.get("context_length", int, 0) >= 2**17 and file.get(".rope.scaling.type") is None:  # from 4B on
        file.assume({".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0})
    if isinstance(tokens := file.get(_TOKENS), list) and "<start_of_turn>" in tokens:
        file.assume({"tokenizer.chat_template": _GEMMA_TEMPLATE})


def _gemma3n(file: Translation) -> None:
    """Retypes Gemma 3n's byte tokens where they are marked as text, which llama.cpp would print by their spelling."""
    tokens, types = file.get(_TOKENS), file.get(_TYPES)
    if isinstance(tokens, list) and isinstance(types, list) and len(tokens) == len(types):
        is_byte = re.compile(r"<0x[0-9A-F]{2}>").fullmatch
        if wrong := {id for id, token in enumerate(tokens) if types[id] != _BYTE and is_byte(str(token))}:
            file.set(
                _TYPES, remember_type([_BYTE if id in wrong else own for id, own in enumerate(types)], ValueType.INT32)
            )


def _gemma4(file: Translation) -> None:
    if file.get("tokenizer.ggml.model") == "llama" and file.get("tokenizer.ggml.merges"):
        file.set("tokenizer.ggml.model", "gemma4")
    file.rename_tensors({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})


def _gpt_oss(file: Translation) -> None:
    names = {f"attn_out.{part}": f"attn_output.{part}" for part in ("weight", "bias")}
    file.rename_tensors(names | {"attn_sinks": "attn_sinks.weight", "ffn_norm.weight": "post_attention_norm.weight"})
    file.assume({".expert_feed_forward_length": file.rows("blk.0.ffn_gate_exps.weight"), ".rope.scaling.type": "yarn"})


def _gated_delta_networks(file: Translation) -> None:
    file.rename_tensors({"ssm_dt": "ssm_dt.bias"})
    keys = file.settings
    if keys.is_list("attention.head_count_kv") and 0 in (heads := keys.list_of("attention.head_count_kv", int)):
        file.assume({".attention.recurrent_layers": [not count for count in heads]})
        file.set(".attention.head_count_kv", max(heads))
    if file.pop(".ssm.v_head_reordered") is False and file.architecture != "qwen3next":
        raise keys.error("ssm.v_head_reordered", "is false, which no released model has; pull the model again")
    if file.architecture == "qwen35moe":
        file.pop(".norm_top_k_prob")  # The class has no other way.


def _glm_flash(file: Translation) -> None:
    """Swaps back GLM Flash's keys for the real heads and for the latent one, and names its pre-tokenizer."""
    size, rank, rotated = (
        file.settings.positive(key, int)
        for key in ("attention.key_length", "attention.kv_lora_rank", "rope.dimension_count")
    )
    sizes = {"key_length": rank + rotated, "value_length": rank, "head_count_kv": 1}
    sizes |= {"key_length_mla": size, "value_length_mla": file.settings.get("attention.value_length", int, size)}
    for key, value in sizes.items():
        file.set(f".attention.{key}", value)
    file.set(_PRE, "glm4")


def _lfm2(file: Translation) -> None:
    file.rename_tensors({"output_norm.weight": "token_embd_norm.weight"})
    if rows := file.rows("blk.0.ffn_gate.weight"):  # The key may hold the width before the class rounded it.
        file.set(".feed_forward_length", rows)


def _mistral3(file: Translation) -> None:
    if file.get(".rope.scaling.mscale") == 1:  # which llama.cpp takes for granted
        file.pop(".rope.scaling.mscale")


def _nemotron(file: Translation) -> None:
    file.rename_tensors({"ffn_latent_in.weight": "ffn_latent_down.weight"})
    file.rename_tensors({"ffn_latent_out.weight": "ffn_latent_up.weight"})
    latent = next((name for name in file.tensors if name.endswith(".ffn_latent_down.weight")), "")
    file.assume({".moe_latent_size": file.rows(latent)})


def _bert(file: Translation) -> None:
    key = "tokenizer.ggml.precompiled_charsmap"
    if isinstance(letters := file.get(key), list) and letters and isinstance(letters[0], str):
        with contextlib.suppress(ValueError):  # The tokenizer refuses what is left.
            file.set(key, remember_type(list(base64.b64decode("".join(letters))), ValueType.UINT8))


_REPAIRS: dict[str, Callable[[Translation], None]] = {
    "bert": _bert,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm_flash,
    "gptoss": _gpt_oss,
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    "mistral3": _mistral3,
    **dict.fromkeys(("nemotron_h_moe", "nemotron_h_omni"), _nemotron),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _gated_delta_networks),
}
