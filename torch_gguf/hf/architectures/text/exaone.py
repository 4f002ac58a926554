"""LG's EXAONE 3 and 4, and K-EXAONE. Where a model has windows, only the layers with one have RoPE."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.table import Architecture, only_from_files
from torch_gguf.hf.architectures.text import llama

# A Llama, whose files keep Q and K in transformers' order.
EXAONE3 = replace(llama.LLAMA, name="exaone", modules=decoder(), suits=only_from_files, model_type="exaone")

_SETTINGS = (*llama.SETTINGS, *common.optional_windows(4))

EXAONE4 = Architecture("exaone4", "Exaone4ForCausalLM", _SETTINGS, decoder(common.SANDWICH_NORMS))

EXAONE_MOE = Architecture(
    "exaone-moe",
    "ExaoneMoeForCausalLM",
    (
        *_SETTINGS,
        *common.expert_counts("num_experts"),
        *routing.expert_groups(),
        routing.EXPERT_WIDTH,
        routing.MlpKinds(),
        routing.SharedExperts("num_shared_experts"),
        *routing.sigmoid_router(routing.MAYBE_NORMALIZED),
    ),
    decoder(routing.MIXTURE),
)

ARCHITECTURES = (EXAONE3, EXAONE4, EXAONE_MOE)
