"""The time to encode one image of 512 pixels a side, beside llama.cpp's, from the same projector.

    python benchmarks/images.py path/to/llama.cpp/bin

The towers are SmolVLM-256M's, and one of Qwen3-VL-2B's shape with random weights. Each side runs in a fresh process, in
turns, and each time is the fastest. llama.cpp's is also the better of its two kinds of attention.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from measuring import in_fresh_process, seconds

import torch_gguf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.multimodal import QWEN3_TOWER, original, picture, tokenizer_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
QWEN_TOWER |= {"num_position_embeddings": 2304, "deepstack_visual_indexes": [5, 17]}


def write_model(path: Path, tower: str, preset: str) -> None:
    if tower == "SmolVLM-256M":
        model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM)
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512})
    else:
        model, processor = original("qwen3_vl", vision_config=QWEN3_TOWER | QWEN_TOWER), tokenizer_of("qwen3_vl")
        for weight in model.model.visual.parameters():
            if weight.dim() > 1:
                weight.normal_(0, 0.02)
    torch_gguf.save_model(model, path, processor, preset, projector_format=preset)


@torch.no_grad()
def ours(path: Path) -> float:
    model, images = torch_gguf.from_pretrained(path, mmproj=True), torch_gguf.load_processor(path).image_processor
    inputs = images([picture(512, 512)], return_tensors="pt")
    return min(seconds(lambda: model.model.get_image_features(**inputs)) for _ in range(3))


def theirs(programs: Path, path: Path, attention: str) -> float:
    picture(512, 512).save(image := path.with_suffix(".png"))
    files = ["-m", path, "--mmproj", path.with_name(f"mmproj-{path.name}"), "--image", ",".join([str(image)] * 3)]
    options = [
        "-p",
        "Hi",
        "-n",
        1,
        "-c",
        2048,
        "-t",
        torch.get_num_threads(),
        "-fa",
        attention,
        "--jinja",
        "--no-warmup",
    ]
    command = map(str, [programs / "llama-mtmd-cli", *files, *options])
    log = subprocess.run(list(command), capture_output=True, check=True, text=True, errors="replace").stderr
    batches = re.findall(r"n_chunks = (\d+).*?encoding done in (\d+) ms", log, re.DOTALL)
    return min(int(milliseconds) / int(images) for images, milliseconds in batches) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--towers", nargs="+", default=["SmolVLM-256M", "Qwen3-VL-2B"])
    parser.add_argument("--presets", nargs="+", default=["F16", "Q8_0"])
    options = parser.parse_args()

    print("| Tower | Format | llama.cpp, s | Ours, s | Our speed over its |\n|---|---|--:|--:|--:|")
    for tower in options.towers:
        for preset in options.presets:
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process(write_model, path := Path(folder, "model.gguf"), tower, preset)
                turns = [(theirs(options.programs, path, each), in_fresh_process(ours, path)) for each in ("on", "off")]
            peer, own = map(min, zip(*turns, strict=True))
            print(f"| {tower} | {preset} | {peer:.2f} | {own:.2f} | {peer / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
