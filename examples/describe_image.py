"""Converts SmolVLM to a GGUF model and its projector, and asks it about an image.

python examples/describe_image.py photo.jpg "What is in this picture?"
"""

import argparse
from pathlib import Path

import transformers

import torch_gguf as tg

CHECKPOINT = "HuggingFaceTB/SmolVLM-256M-Instruct"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("image")
parser.add_argument("question", nargs="?", default="Describe this image.")
parser.add_argument("--model", type=Path, default=Path("smolvlm.gguf"), help="which is written if it is not there")
options = parser.parse_args()

if not options.model.exists():  # This writes mmproj-smolvlm.gguf too.
    original = transformers.AutoModelForImageTextToText.from_pretrained(CHECKPOINT)
    tg.save_model(original, options.model, transformers.AutoProcessor.from_pretrained(CHECKPOINT), "Q8_0")

model = tg.from_pretrained(options.model, mmproj=True)
processor = tg.load_processor(options.model, do_image_splitting=False)  # Its 16 tiles would add detail, and time.

content = [{"type": "image", "path": options.image}, {"type": "text", "text": options.question}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
ids = model.generate(**inputs, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]
print(processor.decode(ids, skip_special_tokens=True).strip())
