"""Overrides the methods of a transformers model that would mishandle packed weights."""

import contextlib
from typing import Any

from torch_gguf.hf.fused import labels
from torch_gguf.hf.loading import peft_model  # noqa: F401  (importing it makes it wait for the first packed module)
from torch_gguf.hf.loading.adapter_base import why_misscaled
from torch_gguf.hf.loading.dequantizing import make_dense
from torch_gguf.hf.loading.trl_tokenizers import offer_tokenizer
from torch_gguf.hf.source_file import has_outgrown_tokenizer
from torch_gguf.nn.installing import report_packed_size
from torch_gguf.peft.fit import misfit
from torch_gguf.pickling import Bound


def override(model: Any) -> None:
    vars(model).update({method.__name__: Bound(method, model) for method in _METHODS})
    report_packed_size(model)
    labels.watch(model)
    offer_tokenizer(model)


def restore(model: Any) -> None:
    for name in (*(method.__name__ for method in _METHODS), "get_memory_footprint", "save_pretrained"):
        vars(model).pop(name, None)
    labels.stop_watching(model)


def has_own_adapter(model: Any) -> bool:
    """Whether the model's own `add_adapter` or `load_adapter` gave it an adapter. A `PeftModel`'s does not count."""
    with contextlib.suppress(ValueError):  # which is how transformers says no
        return bool(getattr(model, "peft_config", None) and model.active_adapters())
    return False


def resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Unpacks the embedding and the head, which can then be trained, and resizes them as usual."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if new_num_tokens in (None, len(embedding.weight)) and pad_to_multiple_of is None:
        return embedding
    make_dense(model, [embedding] if head is None else [embedding, head])
    return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def load_adapter(model: Any, *args: Any, **options: Any) -> Any:
    """Loads an adapter as transformers does, but raises unless all its weights fit. transformers only logs that."""
    before = set(getattr(model, "peft_config", ()))
    report = type(model).load_adapter(model, *args, **options)
    new = set(model.peft_config) - before  # none, if it was swapped for another
    name = min(new or model.active_adapters())
    if cause := misfit(model, name, report) or why_misscaled(model, model.peft_config[name]):
        for added in new:
            model.delete_adapter(added)
        raise ValueError(
            f"the adapter is for another model, or of a kind that only peft.PeftModel.from_pretrained loads: {cause}"
        )
    return report


def get_adapter_state_dict(model: Any, adapter_name: str | None = None, state_dict: Any = None) -> dict[str, Any]:
    """The adapter's weights, and a resized embedding. PEFT notices the new size only by a `config.json`."""
    if not (has_own_adapter(model) and has_outgrown_tokenizer(model)):
        return type(model).get_adapter_state_dict(model, adapter_name, state_dict)
    import peft  # which is optional

    name = adapter_name or model.active_adapters()[0]
    return peft.get_peft_model_state_dict(model, state_dict, name, save_embedding_layers=True)


_METHODS = resize_token_embeddings, load_adapter, get_adapter_state_dict
