"""The names and shapes that ComfyUI and diffusers give to the tensors of diffusion models."""
