"""The text side of Gemma 3n, which carries four residual streams."""

import torch

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, Revealed
from torch_gguf.hf.architectures.rotary import RopeByLayerType
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, marked, stored_as
from torch_gguf.hf.architectures.text import gemma
from torch_gguf.hf.architectures.transforms import Config, Padded

_SPARSITY, _SHARED = "activation_sparsity_scale", "attention.shared_kv_layers"


class _Layers:
    """Each layer's MLP width and activation sparsity, and how many layers share an earlier one's KV cache."""

    def read(self, file: Contents, config: Config) -> None:
        config.intermediate_size = file.per_layer("feed_forward_length", config.num_hidden_layers)
        config.num_kv_shared_layers = int(file.get(_SHARED, float))  # The first converter wrote a float.
        # The file holds each share as a cutoff in standard deviations.
        cutoffs = file.of_layers(_SPARSITY, file.list_of(_SPARSITY, float), config.num_hidden_layers)
        shares = torch.special.ndtr(torch.tensor(cutoffs, dtype=torch.float64))
        config.activation_sparsity_pattern = shares.round(decimals=6).tolist()

    def write(self, config: Config, file: Draft) -> None:
        file.keys["feed_forward_length"], file.keys[_SHARED] = config.intermediate_size, config.num_kv_shared_layers
        file.keys[_SPARSITY] = torch.special.ndtri(torch.tensor(config.activation_sparsity_pattern).float()).tolist()
        for layer in range(config.num_hidden_layers):  # llama.cpp wants these even where it does not read them.
            for name in gemma.OF_LAYERS_THAT_BORROW:
                file.tensors.setdefault(name.format(layer), torch.zeros(file.tensors[name.format(0)].shape))


GEMMA3N = Architecture(
    "gemma3n",
    "Gemma3nForCausalLM",
    (
        *common.DECODER,
        common.RMS_EPSILON,
        common.ATTENTION_BIAS,
        *common.windows(5),
        RopeByLayerType(local_theta=10000.0),
        _Layers(),
        Key("final_logit_softcapping", "final_logit_softcapping", float, 30.0),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        Key("altup.num_inputs", "altup_num_inputs"),
        Key("altup.active_idx", "altup_active_idx", default=0),
        Implied("altup.correct_scale", True),
        Idle("altup.lr_multiplier"),
        gemma.PER_LAYER_VOCABULARY,
        Revealed(laurel_rank=lambda file, c: file.rows("blk.0.laurel_l.weight", 1)),
        Fixed(hidden_activation="gelu_pytorch_tanh", altup_correct_scale=True),
    ),
    common.decoder(
        common.SANDWICH_NORMS,
        {
            "altup.correct_output_scale": "altup_correct_scale.weight",
            "altup.correction_coefs": "altup_correct_coef",
            "altup.prediction_coefs": "altup_predict_coef",
            "altup.modality_router": "altup_router",
            "altup.router_norm": "altup_router_norm",
            "laurel.linear_left": "laurel_l",
            "laurel.linear_right": "laurel_r",
            "laurel.post_laurel_norm": "laurel_post_norm",
        },
    )
    | gemma.PER_LAYER_INPUTS
    | {"model.altup_projections": "altup_proj", "model.altup_unembed_projections": "altup_unembd_proj"},
    spare=gemma.OF_LAYERS_THAT_BORROW,
    unadapted=("per_layer_model_proj", "altup_proj", "altup_unembd_proj", "altup_router"),
    suits=lambda config: config.vocab_size_per_layer_input >= config.vocab_size,
    overflows_float16=True,
)

# The released models' tokens of images and sound take the first token's per-layer input. llama.cpp wants one each.
PADDED_GEMMA3N = marked(
    GEMMA3N,
    "padded",
    settings=(*GEMMA3N.settings, Key("torch_gguf.vocab_size_per_layer_input", "vocab_size_per_layer_input")),
    modules={
        **GEMMA3N.modules,
        "model.embed_tokens_per_layer": stored_as(
            "per_layer_token_embd", Padded("vocab_size_per_layer_input", "vocab_size")
        ),
    },
    suits=lambda config: config.vocab_size_per_layer_input < config.vocab_size,
    stands_for="gemma3n",
)

ARCHITECTURES = (PADDED_GEMMA3N, GEMMA3N)
