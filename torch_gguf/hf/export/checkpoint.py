"""Opens what `torch-gguf convert` was given, without holding its weights in memory."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.hf.architectures import architecture_of_model, model_class_of
from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer

# Where multimodal checkpoints keep the text model.
_TEXT_MODEL = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
# What llama.cpp's text models go without too: towers for images and sound, prediction layers, and BERT's heads.
_OTHER_PARTS = re.compile(r"vision|visual|audio|multi_modal|(^|\.)(mtp|pooler|cls)\.|position_ids")


def open_checkpoint(source: str, scratch: Path) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A model whose weights are read from the checkpoint on each use. Those that transformers joins go to `scratch`."""
    whole = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if getattr(whole, "quantization_config", None):
        raise ValueError(f"{source} is quantized already; convert the dense checkpoint")
    config: Any = getattr(whole, "text_config", None) or whole
    architecture = architecture_of_model(config)
    model_class = model_class_of(architecture)
    tokenizer = checkpoint_tokenizer(source)
    model, report = model_class.from_pretrained(
        source,
        config=config,
        dtype="auto",
        device_map={"": "disk"},
        offload_folder=scratch,
        key_mapping=None if config is whole else _TEXT_MODEL,
        use_kernels=False,
        output_loading_info=True,
        **architecture.arguments,
    )
    unused = [name for name in report["unexpected_keys"] if not _OTHER_PARTS.search(name)]
    if unmatched := sorted({*report["missing_keys"], *unused}):
        raise ValueError(f"the weights in {source} are not those of a {model_class.__name__}: {unmatched[:4]}")
    return model, tokenizer
