"""Quantizes Whisper in place, saves it as GGUF, and loads that file into an empty model."""

import argparse
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import WhisperForConditionalGeneration

import torch_gguf as tg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--format", default="Q5_0")
parser.add_argument("--out", type=Path, default=Path("whisper.gguf"))
options = parser.parse_args()

model = WhisperForConditionalGeneration.from_pretrained(options.model)
frames = 2 * model.config.max_source_positions
inputs = {
    "input_features": torch.randn(1, model.config.num_mel_bins, frames, generator=torch.Generator().manual_seed(0)),
    "decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id]]),
}
with torch.no_grad():
    original, dense_bytes = model(**inputs).logits, model.get_memory_footprint()

# Whisper reads its tables of positions whole, and not row by row.
tg.quantize_(model, options.format, filter=lambda layer, name: "embed_positions" not in name)
tg.save_file(model.state_dict(), options.out, {"general.architecture": "whisper"})

with init_empty_weights():
    loaded = WhisperForConditionalGeneration(model.config).eval()
loaded.tie_weights()
tg.load_into(loaded, options.out)
with torch.no_grad():
    logits = loaded(**inputs).logits
    assert torch.equal(logits, model(**inputs).logits)

print(f"{dense_bytes / 1e6:.0f} MB became {loaded.get_memory_footprint() / 1e6:.0f} MB")
print(f"The logits differ from the original's by {(logits - original).norm() / original.norm():.1%}")
