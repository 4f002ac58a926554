"""Answer a prompt with a GGUF model whose weights stay packed.

python examples/quickstart.py                             # converts SmolLM2-135M-Instruct once
python examples/quickstart.py model.gguf "Why is the sky blue?"
python examples/quickstart.py org/Model-GGUF:Q4_K_M
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import TextStreamer

import torch_gguf as tg

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def converted_model() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-gguf", "smollm2-135m-Q8_0.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "torch_gguf", "convert", CHECKPOINT, str(path), "--preset", "Q8_0"]
        if status := subprocess.call(command):
            sys.exit(status)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a GGUF file, folder or Hub repository")
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    options = parser.parse_args()
    source = options.model or converted_model()

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    model = tg.from_pretrained(source, device_map=device)
    tokenizer = tg.load_tokenizer(source)
    size = model.get_memory_footprint() / 1e6
    print(f"{type(model).__name__}: {model.num_parameters() / 1e6:,.0f} million weights in {size:,.0f} MB")

    print(f"> {options.prompt}")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), max_new_tokens=100, streamer=streamer)


if __name__ == "__main__":
    main()
