"""A Flux transformer from a ComfyUI file, through `load_into` and through diffusers' own GGUF loading.

    python benchmarks/flux.py

Needs Linux and diffusers. The model has Flux's width and random weights, with one double block and two single ones.
Each way runs in a fresh process, in turns, and each time is the fastest.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig
from measuring import in_fresh_process, memory, seconds

import torch_gguf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.comfy_files import flux_weights, write

BLOCKS = {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}
TOKENS = {"128 px": (64, 64), "512 px": (1024, 512)}  # of the image and of the text


def empty() -> FluxTransformer2DModel:
    with torch.device("meta"):
        return FluxTransformer2DModel(**BLOCKS)


def write_model(path: Path, format: str) -> None:
    empty().save_config(path.parent)
    write(path, flux_weights(empty().config), format, reshape=False)  # diffusers cannot read reshaped tensors


def ours(path: Path, dtype: torch.dtype) -> FluxTransformer2DModel:
    return torch_gguf.load_into(empty().to(dtype), path)


def theirs(path: Path, dtype: torch.dtype) -> FluxTransformer2DModel:
    quantization = GGUFQuantizationConfig(compute_dtype=dtype)
    return FluxTransformer2DModel.from_single_file(
        str(path), config=str(path.parent), quantization_config=quantization, torch_dtype=dtype, local_files_only=True
    )


LOADERS = {"torch_gguf": ours, "diffusers": theirs}


def inputs(image: int, text: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    config, generator = empty().config, torch.Generator().manual_seed(0)
    shapes = {
        "hidden_states": (1, image, config.in_channels),
        "encoder_hidden_states": (1, text, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "img_ids": (image, 3),
        "txt_ids": (text, 3),
    }
    drawn = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}
    return drawn | dict.fromkeys(("timestep", "guidance"), torch.tensor([1 / 16]))


@torch.no_grad()
def measure(loader: str, path: Path, dtype: torch.dtype) -> tuple[list[float], list]:
    """The seconds of loading and of each forward and the peak memory, then one output."""
    batches = [inputs(*tokens, dtype) for tokens in TOKENS.values()]
    before, start = memory("VmRSS"), time.perf_counter()
    model = LOADERS[loader](path, dtype)
    times = [time.perf_counter() - start]
    output = model(**batches[0]).sample.double()
    times += [min(seconds(lambda batch=batch: model(**batch)) for _ in range(2)) for batch in batches]
    return [*times, (memory("VmHWM") - before) / 1e6], output.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="Q4_K", help="default: %(default)s")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each way; default: %(default)s")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_model, path := Path(folder, "flux.gguf"), options.format)
        print(f"{path.stat().st_size / 1e6:,.0f} MB\n")
        steps = " | ".join(f"{size}, s" for size in TOKENS)
        print(f"| Loader | Load, s | {steps} | Peak memory, MB | Difference |\n|---|{'--:|' * 5}")
        runs, outputs = {loader: [] for loader in LOADERS}, {}
        for loader in [*LOADERS] * options.rounds:
            figures, output = in_fresh_process(measure, loader, path, getattr(torch, options.dtype))
            runs[loader].append(figures)
            outputs[loader] = torch.tensor(output)
    for loader, results in runs.items():
        *times, peaks = zip(*results, strict=True)
        cells = [f"{min(each):.2f}" for each in times] + [f"{max(peaks):,.0f}"]
        difference = (outputs[loader] - outputs["diffusers"]).norm() / outputs["diffusers"].norm()
        print(f"| {loader} | {' | '.join(cells)} | {f'{difference:.2%}' if difference else ''} |")


if __name__ == "__main__":
    main()
