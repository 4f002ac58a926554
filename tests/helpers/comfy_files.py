"""Files as ComfyUI's tools write them: with the `gguf` package, original names, and rows of 256 where others misfit."""

import re

import gguf
import torch

import torch_gguf as tg

SMALL_FLUX = {
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "in_channels": 32,
    "joint_attention_dim": 96,
    "pooled_projection_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "guidance_embeds": True,
}


def write(path, weights, format="Q8_0", *, reshape=True, prefix="", architecture="flux", shapes=None, floats="^$"):
    """Returns the values that the file holds, as the `gguf` package decodes them. `shapes` overrides recorded ones.

    Vectors stay float32, and so do the tensors whose names have the pattern `floats`.
    """
    writer, values = gguf.GGUFWriter(path, architecture), {}
    if architecture is None:  # stable-diffusion.cpp writes no metadata
        writer.kv_data[0].clear()
    recorded = {}
    for name, weight in weights.items():
        is_float = weight.dim() < 2 or re.search(floats, name)
        data, kind = weight.detach().float(), gguf.GGMLQuantizationType["F32" if is_float else format]
        if reshape and data.dim() > 1 and data.numel() >= 512 and not data.numel() % 256 and data.shape[-1] % 256:
            data, recorded[name] = data.reshape(-1, 256), list(weight.shape)
        if data.dim() > 1 and data.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        stored = _encode(data, kind)
        writer.add_tensor(prefix + name, stored, raw_dtype=kind)
        values[name] = torch.tensor(gguf.dequantize(stored, kind)).view(weight.shape)
    for name, shape in (recorded | (shapes or {})).items():
        writer.add_key_value(key := f"comfy.gguf.orig_shape.{prefix}{name}", shape, gguf.GGUFValueType.get_type(shape))
        if isinstance(shape, list) and any(type(size) is int and size >= 2**31 for size in shape):
            writer.kv_data[0][key].sub_type = gguf.GGUFValueType.INT64
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def _encode(data, kind):
    if kind.name.endswith("_K"):  # which the package can only decode
        return tg.quantize(data, kind.name).blocks.numpy()
    return gguf.quantize(data.numpy(), kind)


def flux_weights(config):
    """Random weights, in the names and shapes of Black Forest Labs' code, for a config of diffusers."""
    head = config["attention_head_dim"]
    width, channels = head * config["num_attention_heads"], config["in_channels"]
    layers = {"img_in": (width, channels), "txt_in": (width, config["joint_attention_dim"])}
    embedders = {"time_in": 256, "vector_in": config["pooled_projection_dim"]}
    for name, inputs in (embedders | ({"guidance_in": 256} if config["guidance_embeds"] else {})).items():
        layers |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    norms = []
    for stream in (f"double_blocks.{i}.{kind}" for i in range(config["num_layers"]) for kind in ("img", "txt")):
        layers |= {f"{stream}_mod.lin": (6 * width, width), f"{stream}_attn.qkv": (3 * width, width)}
        layers |= {f"{stream}_attn.proj": (width, width)}
        layers |= {f"{stream}_mlp.0": (4 * width, width), f"{stream}_mlp.2": (width, 4 * width)}
        norms.append(f"{stream}_attn.norm")
    for block in (f"single_blocks.{i}" for i in range(config["num_single_layers"])):
        layers |= {f"{block}.linear1": (7 * width, width), f"{block}.linear2": (width, 5 * width)}
        layers |= {f"{block}.modulation.lin": (3 * width, width)}
        norms.append(f"{block}.norm")
    layers |= {"final_layer.adaLN_modulation.1": (2 * width, width), "final_layer.linear": (channels, width)}

    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, (rows, columns) in layers.items():
        weights[f"{name}.weight"] = torch.randn(rows, columns, generator=generator).mul_(columns**-0.5)
        weights[f"{name}.bias"] = torch.randn(rows, generator=generator) / 4
    for name in (f"{norm}.{kind}_norm.scale" for norm in norms for kind in ("query", "key")):
        weights[name] = 0.5 + torch.rand(head, generator=generator)
    return weights
