"""AI21's Jamba: Mamba in most layers and attention in the rest, with experts at regular steps."""

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.heads import FULL, RECURRENT, LayersWithoutHeads
from torch_gguf.hf.architectures.keys import Key, Quotient, Revealed
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text import recurrent
from torch_gguf.hf.architectures.transforms import Config


def _period_and_offset(flags: list[bool], what: str) -> tuple[int, int]:
    """Expresses a flag for each layer as the period and the offset that the config takes."""
    first, second, *_ = [*(layer for layer, flag in enumerate(flags) if flag), len(flags), len(flags) + 1]
    period = max(second - first, first + 1) if sum(flags) > 1 else len(flags) + 1
    if flags != [layer % period == first for layer in range(len(flags))]:
        raise GGUFError(f"the layers with {what} are not at regular steps, which transformers cannot express")
    return period, first


class _RegularLayers(LayersWithoutHeads):
    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        attends = [kind == FULL for kind in config.layer_types]
        del config.layer_types  # The class derives the list.
        config.attn_layer_period, config.attn_layer_offset = _period_and_offset(attends, "attention")
        routes = routing.layers_with_experts(file, config)
        config.expert_layer_period, config.expert_layer_offset = _period_and_offset(routes, "experts")


_NORMS = {f"{part}_layernorm": f"ssm_{part}_norm" for part in ("dt", "b", "c")}

JAMBA = Architecture(
    "jamba",
    "JambaForCausalLM",
    (
        *common.TRUNK,
        _RegularLayers(RECURRENT),
        *common.EVEN_HEAD_SIZE,
        *common.SWIGLU,
        Key("expert_count", "num_experts", default=1),
        Key("expert_used_count", "num_experts_per_tok", default=1),
        Key("ssm.conv_kernel", "mamba_d_conv"),
        Key("ssm.state_size", "mamba_d_state"),
        Key("ssm.time_step_rank", "mamba_dt_rank"),
        Quotient("ssm.inner_size", "mamba_expand", "hidden_size"),
        Revealed(mamba_conv_bias="blk.{}.ssm_conv1d.bias", mamba_proj_bias="blk.{}.ssm_in.bias"),
    ),
    decoder(
        common.gated_mlp("feed_forward"),
        common.experts("feed_forward.experts", "feed_forward.router"),
        {f"mamba.{name}": entry for name, entry in {**recurrent.MAMBA_MIXER, **_NORMS}.items()},
        {"pre_ff_layernorm": "ffn_norm"},
    )
    | {"model.final_layernorm": "output_norm"},
    bypassed=recurrent.FALCON_MAMBA.bypassed,
)

ARCHITECTURES = (JAMBA,)
