"""The fine-tuning example's loss curve with `precision="fast"`, whose backward matmul rounds, beside `"exact"`.

python benchmarks/lora_loss.py model.gguf
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import torch

import torch_gguf

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from finetune_lora import tune

EPOCHS = 6


def losses(path: Path, precision: str) -> list[float]:
    """The mean training loss of each epoch."""
    model, steps = torch_gguf.from_pretrained(path, precision=precision), []
    loss_function = model.loss_function

    def noted(*args: Any, **kwargs: Any) -> torch.Tensor:
        steps.append((loss := loss_function(*args, **kwargs)).item())
        return loss

    model.loss_function = noted
    with contextlib.redirect_stdout(sys.stderr):
        tune(model, torch_gguf.load_tokenizer(path), EPOCHS)
    return torch.tensor(steps).view(EPOCHS, -1).mean(1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="with a chat template")
    path = parser.parse_args().model
    print("| Mean loss in epoch |", " | ".join(map(str, range(1, EPOCHS + 1))), "|\n|---|" + "--:|" * EPOCHS)
    for precision in ("exact", "fast"):
        print(f"| `{precision}` |", " | ".join(f"{loss:.4f}" for loss in losses(path, precision)), "|", flush=True)


if __name__ == "__main__":
    main()
