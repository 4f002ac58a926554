"""The last step of a load: gives a built model its fused layers, its replayed `generate` and the file's settings."""

import torch

from torch_gguf.backends import heap
from torch_gguf.errors import naming
from torch_gguf.hf.decoding.compile import replay_by_default
from torch_gguf.hf.fused import fuse
from torch_gguf.hf.fused.overflow import OverflowGuard
from torch_gguf.hf.fused.shared_rotation import share_rotations
from torch_gguf.hf.loading.building import Built
from torch_gguf.hf.loading.describing import Description
from torch_gguf.hf.loading.dtype import UNSAID
from torch_gguf.hf.loading.prediction_layer import offer_prediction_layer
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.loading.sampling import read_generation_config
from torch_gguf.hf.source_file import name_of, set_source_file


def attach(built: Built, description: Description, request: LoadRequest) -> None:
    model = built.model
    set_source_file(model, description.source_file)
    model.name_or_path = model.config.name_or_path = name_of(request.source)
    # The kernels take no DTensor.
    is_fast = request.precision == "fast" and not request.dequantize and "distributed_config" not in request.options
    if is_fast:
        heap.keep_activations()
    if is_fast and built.is_packed:
        fuse(model)
    elif description.rotation.names:
        share_rotations(model)
    if is_fast and model.can_generate():
        replay_by_default(model, is_fused=built.is_packed)
    if description.dtype == torch.float16 and request.dtype in UNSAID:
        model.register_forward_hook(OverflowGuard())
    if model.can_generate():
        offer_prediction_layer(model, description, request.precision)
        if request.options.get("generation_config") is None:  # A caller's own replaces the file's, as in transformers.
            with naming(description.place):
                read_generation_config(description.source_file.metadata, model)
