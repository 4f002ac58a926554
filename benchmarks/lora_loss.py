"""The fine-tuning example's loss curve over a packed model, beside that of the dense one.

python benchmarks/lora_loss.py model.gguf
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import torch_gguf

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from finetune_lora import tune
from quillmoor import CONVERSATIONS, SETTINGS

EPOCHS = int(SETTINGS["num_train_epochs"])


def losses(path: Path, is_dense: bool) -> list[float]:
    """The mean training loss of each epoch. The dense model runs in float32, and the packed one at TRL's defaults."""
    model = torch_gguf.from_pretrained(path, dequantize=is_dense)
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as folder:
        trainer = tune(model, CONVERSATIONS, Path(folder), **SETTINGS, logging_strategy="epoch", bf16=not is_dense)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="with a chat template")
    path = parser.parse_args().model
    print("| Mean loss in epoch |", " | ".join(map(str, range(1, EPOCHS + 1))), "|\n|---|" + "--:|" * EPOCHS)
    for name in ("dense", "packed"):
        print(f"| {name} |", " | ".join(f"{loss:.4f}" for loss in losses(path, name == "dense")), "|", flush=True)


if __name__ == "__main__":
    main()
