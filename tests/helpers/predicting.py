"""Tiny files with a prediction layer, whose reference is transformers' own `MtpModel`."""

import copy

import torch

import torch_gguf as tg
from helpers.families import family_model
from helpers.models import byte_level_tokenizer, edited, randomized

_ENDS = {
    "output_norm": "shared_head_norm",
    **{f"output_hc_{part}": f"hc_head_{part}" for part in ("norm", "down", "up")},
}


def with_prediction_layer(family):
    """A dense model, and a random prediction layer for it."""
    from transformers.modeling_layers import MtpModel

    model = family_model(family)
    config = model.config
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    kinds = [kind for kind in getattr(config, "layer_types", None) or () if kind != "linear_attention"]
    config.mtp_layer_types = kinds[-1:] or None
    state = copy.deepcopy(model.state_dict())
    predictor = randomized(MtpModel(model, 1))
    model.load_state_dict(state)
    # transformers' layer does not expect the pair that a block with an indexer returns.
    predictor.layers[0].mtp_block.register_forward_hook(lambda _, x, y: y[0] if isinstance(y, tuple) else y)
    return model, predictor


def save_with_prediction_layer(model, predictor, folder, preset="Q8_0"):
    """The layer's block is written as the only layer of a model, and then takes the names that llama.cpp gives it."""
    layer, count = predictor.layers[0], model.config.num_hidden_layers
    single = type(model)(copy.deepcopy(predictor.config))
    single.model.layers[0] = layer.mtp_block
    if has_streams := hasattr(layer, "h_proj"):
        single.model.hyper_connection_mixer = layer.hyper_connection_mixer
    else:
        single.model.norm = layer.post_norm
    path, other = (
        tg.save_model(each, folder / name, byte_level_tokenizer(), preset, torch_only=True)
        for each, name in ((model, "trunk.gguf"), (single, "single.gguf"))
    )
    tensors, prefix = {}, f"blk.{count}."
    for name, tensor in tg.load_file(other).items():
        if name.startswith("blk.0."):
            tensors[prefix + name.removeprefix("blk.0.")] = tensor
        elif end := _ENDS.get(name.removesuffix(".weight")):
            tensors[f"{prefix}nextn.{end}.weight"] = tensor
    joined = torch.cat([layer.e_proj.weight, layer.h_proj.weight], 1) if has_streams else layer.eh_proj.weight
    tensors[f"{prefix}nextn.eh_proj.weight"] = tg.quantize(joined.detach(), "Q8_0")
    for name in ("enorm", "hnorm"):  # as the factor, which Qwen's checkpoints hold less one
        tensors[f"{prefix}nextn.{name}.weight"] = getattr(layer, name).weight.detach() + (
            "Qwen" in type(model).__name__
        )
    metadata = tg.GGUFFile(path).metadata
    architecture = metadata["general.architecture"]
    by_layer = {key: value for key, value in metadata.items() if isinstance(value, list) and len(value) == count}
    keys = {key: [*value, value[-1]] for key, value in by_layer.items() if ".attention." in key}
    keys |= {f"{architecture}.block_count": count + 1, f"{architecture}.nextn_predict_layers": 1}
    return edited(path, keys, tensors, "model.gguf")
