"""Cohere's Command and Aya models, which run attention and the MLP side by side."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.keys import Choice, Draft, Fixed, Key, Revealed, Setting
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.transforms import Config

_TRUNK = (*common.DECODER, common.SILU, common.ATTENTION_BIAS, Rope(), Key("logit_scale", "logit_scale", float, 1.0))
_EPSILON = common.layer_norm_epsilon("layer_norm_eps")
_DENSE = (*_TRUNK, common.FEED_FORWARD, _EPSILON)

COHERE = Architecture(
    "command-r", "CohereForCausalLM", (*_DENSE, Revealed(use_qk_norm="blk.{}.attn_q_norm.weight")), decoder()
)
COHERE2 = Architecture("cohere2", "Cohere2ForCausalLM", (*_DENSE, *common.windows(4)), decoder())


class _NormalizedSoftmax(Setting):
    """Marks softmax routing as normalized, which it is in the class whatever `norm_topk_prob` says."""

    def write(self, config: Config, file: Draft) -> None:
        file.keys["expert_weights_norm"] |= config.expert_selection_fn == "softmax"


COHERE2_MOE = Architecture(
    "cohere2moe",
    "Cohere2MoeForCausalLM",
    (
        *_TRUNK,
        replace(common.RMS_EPSILON, default=None),  # With it, the norms are RMS norms.
        replace(_EPSILON, default=lambda c: c.rms_norm_eps),
        *common.windows(4, shift=0),
        *common.expert_counts("num_experts"),
        replace(routing.EXPERT_WIDTH, attribute="intermediate_size"),
        Key("feed_forward_length", "prefix_dense_intermediate_size", default=lambda c: c.intermediate_size),
        routing.MlpKinds(),
        routing.SharedExperts("num_shared_experts", "intermediate_size"),
        Choice(routing.GATING, "expert_selection_fn", {"sigmoid": routing.SIGMOID, "softmax": routing.SOFTMAX}),
        routing.MAYBE_NORMALIZED,
        _NormalizedSoftmax(),
        Fixed(shared_expert_combination_strategy="average", prefix_dense_sliding_window_pattern=1),
    ),
    decoder(routing.MIXTURE),
)

ARCHITECTURES = (COHERE, COHERE2, COHERE2_MOE)
