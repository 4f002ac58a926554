"""What the caller asks of a load. It is checked before the download, which may take an hour."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from torch_gguf.tensor.packed import Precision, check_precision


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `from_pretrained`, which describes them."""

    source: str | os.PathLike[str]
    gguf_file: str | None = None
    hub: Mapping[str, Any] = field(default_factory=dict)  # the Hub's options
    dtype: torch.dtype | str | None = None
    device_map: Any = None
    attn_implementation: str | None = None
    config: PreTrainedConfig | None = None
    model_class: type[PreTrainedModel] | None = None
    precision: Precision = "fast"
    dequantize: bool = False
    mmproj: bool | str | os.PathLike[str] = False
    ple: str | os.PathLike[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for the config, or for transformers' `from_pretrained`
    may_freeze: bool = False  # lets even an unquantized file's 16-bit matrices stay mapped under another dtype

    def __post_init__(self) -> None:
        config, kind = self.config, self.model_class
        check_precision(self.precision)
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a transformers config, not a {type(config).__name__}")
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
            raise TypeError(f"model_class must be a concrete transformers class such as LlamaModel, not {kind!r}")
        if self.options.get("quantization_config") is not None:
            raise ValueError("a GGUF model is quantized already, and takes no quantization_config")
