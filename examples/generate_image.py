"""Paints an image with Z-Image, from ComfyUI's GGUF file of its transformer and llama.cpp's of its text encoder.

python examples/generate_image.py z_image_turbo-Q4_K_M.gguf Qwen3-4B-Q4_K_M.gguf "A lighthouse at dusk"
"""

import argparse

import accelerate
import torch
from diffusers import ZImagePipeline, ZImageTransformer2DModel

import torch_gguf as tg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("transformer")
parser.add_argument("text_encoder")
parser.add_argument("prompt")
parser.add_argument("--base", default="Tongyi-MAI/Z-Image-Turbo", help="for the configs, the scheduler and the VAE")
parser.add_argument("--lora")
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--out", default="image.png")
options = parser.parse_args()

dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
config = ZImageTransformer2DModel.load_config(options.base, subfolder="transformer")
with accelerate.init_empty_weights():
    transformer = ZImageTransformer2DModel.from_config(config).to(dtype)

pipeline = ZImagePipeline.from_pretrained(
    options.base,
    transformer=tg.load_into(transformer, options.transformer, precision="fast").eval(),
    text_encoder=tg.from_pretrained(options.text_encoder, dtype=dtype),
    tokenizer=tg.load_tokenizer(options.text_encoder),
    torch_dtype=dtype,
)
if options.lora:
    pipeline.load_lora_weights(options.lora)
if torch.cuda.is_available():
    pipeline.enable_model_cpu_offload()  # Each part visits the GPU in turn, packed.

size = {"height": options.size, "width": options.size}
pipeline(options.prompt, **size, num_inference_steps=9, guidance_scale=0.0).images[0].save(options.out)
