"""A diffusion transformer from a ComfyUI file, through `load_into` and through diffusers' own GGUF loading.

    python benchmarks/diffusion.py wan

Needs Linux and diffusers. The models have their real width and random weights: one block of Wan 14B, or one double and
two single blocks of Flux. Each way runs in a fresh process, in turns, and each time is the fastest.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig, WanTransformer3DModel
from measuring import in_fresh_process, memory, seconds

import torch_gguf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.comfy_files import flux_weights, write
from helpers.diffusion import original_weights

MODELS = {
    "wan": (WanTransformer3DModel, {"num_layers": 1}),
    "flux": (FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}),
}
TEXT_TOKENS = 512


def empty(family: str) -> Any:
    with accelerate.init_empty_weights():
        return MODELS[family][0](**MODELS[family][1])


def write_model(family: str, path: Path, format: str) -> None:
    (model := empty(family)).save_config(path.parent)
    weights = flux_weights(model.config) if family == "flux" else original_weights("wan", type(model)(num_layers=1))
    write(path, weights, format, reshape=False, floats="modulation$")  # diffusers cannot read reshaped tensors


def load(loader: str, family: str, path: Path, dtype: torch.dtype) -> Any:
    if loader != "diffusers":
        return torch_gguf.load_into(empty(family).to(dtype), path, precision=loader)
    quantization = GGUFQuantizationConfig(compute_dtype=dtype)
    return MODELS[family][0].from_single_file(
        str(path), config=str(path.parent), quantization_config=quantization, torch_dtype=dtype, local_files_only=True
    )


def inputs(family: str, tokens: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    shapes = {"hidden_states": (1, 16, 1, 16, tokens // 4), "encoder_hidden_states": (1, TEXT_TOKENS, 4096)}
    times = {"timestep": torch.tensor([1 / 16])}
    if family == "flux":
        shapes |= {"hidden_states": (1, tokens, 64), "pooled_projections": (1, 768)}
        shapes |= {"img_ids": (tokens, 3), "txt_ids": (TEXT_TOKENS, 3)}
        times["guidance"] = times["timestep"]
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()} | times


@torch.no_grad()
def measure(loader: str, options: argparse.Namespace, path: Path) -> tuple[list[float], list]:
    """The seconds of loading and of each forward and the peak memory, then one output."""
    dtype, outputs = getattr(torch, options.dtype), []
    batches = [inputs(options.family, tokens, dtype) for tokens in options.tokens]
    before, start = memory("VmRSS"), time.perf_counter()
    model = load(loader, options.family, path, dtype)
    times = [time.perf_counter() - start]
    model(**inputs(options.family, 16, dtype))  # which reads the file in
    times += [seconds(lambda batch=batch: outputs.append(model(**batch).sample)) for batch in batches]
    return [*times, (memory("VmHWM") - before) / 1e6], outputs[0].double().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=MODELS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024], help="of the image; default: %(default)s")
    parser.add_argument("--format", default="Q4_K", help="default: %(default)s")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each way; default: %(default)s")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_model, options.family, path := Path(folder, "model.gguf"), options.format)
        print(f"{path.stat().st_size / 1e6:,.0f} MB\n")
        steps = " | ".join(f"{tokens:,} tokens, s" for tokens in options.tokens)
        print(
            f"| Loader | Load, s | {steps} | Peak memory, MB | Difference |\n|---|{'--:|' * (3 + len(options.tokens))}"
        )
        runs, outputs = {loader: [] for loader in ("exact", "fast", "diffusers")}, {}
        for loader in [*runs] * options.rounds:
            figures, output = in_fresh_process(measure, loader, options, path)
            runs[loader].append(figures)
            outputs[loader] = torch.tensor(output)
    for loader, results in runs.items():
        *times, peaks = zip(*results, strict=True)
        cells = [f"{min(each):.2f}" for each in times] + [f"{max(peaks):,.0f}"]
        difference = (outputs[loader] - outputs["exact"]).norm() / outputs["exact"].norm()
        print(f"| {loader} | {' | '.join(cells)} | {f'{difference:.2%}' if difference else ''} |")


if __name__ == "__main__":
    main()
