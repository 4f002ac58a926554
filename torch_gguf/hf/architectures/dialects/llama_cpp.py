"""What llama.cpp's converter once wrote or left out, and what other converters took over from it."""

import math

from torch_gguf.hf.architectures.dialects.translation import Translation
from torch_gguf.hf.architectures.rope import yarn_gain

_PRE = "tokenizer.ggml.pre"
_MULTIPLIER, _WHOLE = "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"

# Where a file names no split, or says "default", a token gives its vocabulary away, or else the architecture does.
_SPLITS_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|header_start|>": "llama4",
    "<|START_OF_TURN_TOKEN|>": "command-r",
    "[TOOL_CALLS]": "tekken",
    "[gMASK]": "glm4",
}
_SPLITS_BY_ARCHITECTURE = {
    "gpt-oss": "gpt-4o",
    **dict.fromkeys(("gptneox", "olmo"), "olmo"),
    "starcoder": "refact",
    "starcoder2": "starcoder",
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("gpt2", "phi2"), "gpt-2"),
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe"), "tekken"),
    **dict.fromkeys(
        ("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"
    ),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **{name: name for name in ("bloom", "falcon", "llama4")},
}


def translate(file: Translation) -> None:
    _name_split(file)
    _settle_yarn(file)
    file.drop_tensors(r"blk\.\d+\.attn_rot_embd(\.weight)?")  # RoPE's frequencies, which follow from the keys
    # The converter takes a classifier of two unnamed classes for the layer before one.
    head = file.tensors.get("cls.weight")
    if file.architecture == "bert" and head is not None and head.shape[:1] != head.shape[1:]:
        file.rename_tensors({"cls.weight": "cls.output.weight", "cls.bias": "cls.output.bias"})


def _name_split(file: Translation) -> None:
    tokens = file.get("tokenizer.ggml.tokens")
    if file.get("tokenizer.ggml.model") != "gpt2" or file.get(_PRE) not in (None, "", "default"):
        return
    tokens = tokens if isinstance(tokens, list) else []
    known = [split for token, split in _SPLITS_BY_TOKEN.items() if token in tokens]
    if not known and "<|endofprompt|>" in tokens:  # OpenAI's last two
        known = ["gpt-4o" if len(tokens) > 200_000 else "dbrx"]
    if split := next(iter(known), _SPLITS_BY_ARCHITECTURE.get(file.architecture)):
        file.set(_PRE, split)


def _settle_yarn(file: Translation) -> None:
    """Repairs YaRN's two `attn_factor` keys, which converters have confused.

    YaRN lengthens each rotation by a standard factor. One key should multiply that, and the other replace it.
    """
    keys = file.settings
    if keys.optional("rope.scaling.type", str) != "yarn":
        return
    standard = yarn_gain(keys.get("rope.scaling.factor", float, 1.0))
    multiplier, whole = keys.optional(_MULTIPLIER, float), keys.optional(_WHOLE, float)
    if whole is None and multiplier is not None:
        # OLMo 3's first converter put the whole factor under the multiplier's key.
        if file.architecture == "olmo2" or math.isclose(multiplier, standard, rel_tol=1e-3):
            file.rename_keys({f".{_MULTIPLIER}": f".{_WHOLE}"})
    elif whole is not None and multiplier is None:
        # The converter also copies a checkpoint's `attn_factor` here. That is vLLM's multiplier, which goes with
        # `extrapolation_factor` or cancels the standard factor. transformers and llama.cpp both ignore it.
        cancels = math.isclose(whole * standard, 1, rel_tol=1e-3)
        if cancels or "rope.scaling.yarn_ext_factor" in keys:
            file.pop(f".{_WHOLE}")
