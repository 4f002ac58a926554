"""Tells whether an adapter's saved weights and the layers that PEFT made for them match."""

from typing import Any

from torch import nn

PREFIX = "base_model.model."  # of every name that PEFT saves


def misfit(model: nn.Module, adapter: str, report: Any) -> str | None:
    """Says why an adapter was not loaded whole, by the `report` of its loading. None if it was."""
    import peft  # which is optional

    state, missing = model.state_dict(keep_vars=True), set(report.missing_keys)
    saved = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    # Some methods share parameters among layers, and some have parameters that they never save.
    unset = set(map(id, saved.values())) - {id(tensor) for name, tensor in state.items() if name not in missing}
    if lacking := sorted(name for name in missing if id(state[name]) in unset):
        return f"it lacks {lacking[0].removeprefix(PREFIX)}"
    # With the embeddings, PEFT saves a second copy of what it trains in them.
    copies = {".".join(part for part in name.split(".") if part != adapter) for name in state}
    if unused := sorted(set(report.unexpected_keys) - copies):
        return f"the model has no place for {unused[0].removeprefix(PREFIX)}"
    return None
