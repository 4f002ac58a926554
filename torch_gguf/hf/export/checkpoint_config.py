"""Reads a checkpoint's config, and repairs what hand edits commonly leave in it."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from torch_gguf.hf.export.checkpoint_files import read_settings


def read_config(source: str) -> Any:
    if (written := read_settings(source, "config.json")) is None and read_settings(source, "adapter_config.json"):
        raise ValueError(f"{source} holds an adapter, not a model; convert its base, with --lora {source}")
    if read_settings(source, "hadamard_packing.json"):
        raise ValueError(
            f"the weights in {source} are rotated, as its hadamard_packing.json says, and transformers would run "
            "them as they are; take the model's GGUF file, or make one with llama.cpp's converter"
        )
    meant = copy.deepcopy(written) or {}
    text = meant.get("text_config") or {}
    if text.get("rope_parameters") and meant.get("rope_scaling") and not text.get("rope_scaling"):
        text["rope_scaling"] = meant.pop("rope_scaling")
    for part in (meant, text):
        _join_rope_settings(part, source)
    if not written or meant == written:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    else:
        with tempfile.TemporaryDirectory() as folder:  # The Auto class has rules of its own for choosing a class.
            Path(folder, "config.json").write_text(json.dumps(meant), "utf-8")
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("transformers_weights", None)  # `stored_tensors` has heeded it.
    return config


def _join_rope_settings(config: dict[str, Any], source: str) -> None:
    """Merges a hand-added `rope_scaling` into `rope_parameters`, which transformers would otherwise drop."""
    if not (parameters := config.get("rope_parameters")):
        return
    outer, inner = config.get("rope_theta"), parameters.get("rope_theta")
    if None not in (outer, inner) and outer != inner:
        raise ValueError(f"config.json in {source} has rope_theta {outer}, but {inner} in rope_parameters; delete one")
    if not (scaling := config.get("rope_scaling")):
        return
    if kinds := [kind for kind, each in parameters.items() if isinstance(each, dict)]:  # one for each type of layer
        if scaling.keys() <= parameters.keys():
            by_kind = scaling
        elif "full_attention" in kinds:
            by_kind = {"full_attention": scaling}
        else:
            raise ValueError(f"config.json in {source} has rope_scaling beside rope_parameters; move it into those")
        parameters |= {kind: _joined(parameters[kind] or {}, each or {}) for kind, each in by_kind.items()}
    else:
        config["rope_parameters"] = _joined(parameters, scaling)
    del config["rope_scaling"]


def _joined(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    kinds = (each.get(key) for each in (scaling, parameters) for key in ("rope_type", "type"))
    kind = next(filter(None, kinds), "default")
    joined = parameters | scaling | {"rope_type": "default" if kind == "mrope" else kind}
    return {key: value for key, value in joined.items() if key != "type"}
