"""Encoders for embeddings and reranking: BERT, whose files also hold RoBERTa and XLM-R, Nomic's, and ModernBERT."""

import warnings
from dataclasses import replace
from typing import Any

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.classifier import POOLING, Labels, has_classifier
from torch_gguf.hf.architectures.keys import Choice, Fixed, Implied, Key, Revealed, Setting
from torch_gguf.hf.architectures.rotary import Rope, RopeByLayerType
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, only_from_files
from torch_gguf.hf.architectures.transforms import Config
from torch_gguf.nn.pooling import FirstToken

_ENCODER = (*common.TRUNK, common.NO_KV_HEADS, common.FEED_FORWARD, Implied("attention.causal", False))
_WITH_SEGMENTS = (
    common.layer_norm_epsilon("layer_norm_eps"),
    Revealed(type_vocab_size=lambda file, c: file.rows("token_types.weight", 1)),
)
_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}


def _under(path: str, table: Table) -> dict[str, str | Layout]:
    return {f"{path}.{name}": entry for name, entry in table.items()}


BERT = Architecture(
    "bert",
    "BertModel",
    (*_ENCODER, *common.EVEN_HEAD_SIZE, *_WITH_SEGMENTS, Fixed(hidden_act="gelu", is_decoder=False)),
    _EMBEDDINGS
    | in_layers(
        {
            "attention.self.query": "attn_q",
            "attention.self.key": "attn_k",
            "attention.self.value": "attn_v",
            "attention.output.dense": "attn_output",
            "attention.output.LayerNorm": "attn_output_norm",
            "intermediate.dense": "ffn_up",
            "output.dense": "ffn_down",
            "output.LayerNorm": "layer_output_norm",
        },
        "encoder.layer",
    ),
    arguments={"add_pooling_layer": False},  # the converter drops it
)

BERT_CLASSIFIER = Architecture(
    "bert",
    "BertForSequenceClassification",
    (*BERT.settings, Labels()),
    _under("bert", BERT.modules) | {"bert.pooler.dense": "cls", "classifier": "cls.output"},
    applies=has_classifier,
)


class _LostPooler(Setting):
    def read(self, file: Contents, config: Config) -> None:
        warnings.warn(
            "this classifier's file lacks the pooler, which llama.cpp's converter drops, so its scores are not the "
            "original's. `torch-gguf convert` keeps it.",
            stacklevel=2,
        )


def _remove_pooler(model: Any) -> None:
    model.base_model.pooler = FirstToken()


POOLERLESS_CLASSIFIER = replace(
    BERT_CLASSIFIER,
    settings=(*BERT_CLASSIFIER.settings, _LostPooler()),
    applies=lambda file: has_classifier(file) and not file.has("cls.weight"),
    suits=only_from_files,
    adjust=_remove_pooler,
)

_SOME_PADDING = Revealed(pad_token_id=lambda file, c: 0)  # The class needs one, even where the file names none.

NOMIC_BERT = Architecture(
    "nomic-bert",
    "NomicBertModel",
    (*_ENCODER, *common.FREE_HEAD_SIZE, *_WITH_SEGMENTS, common.SILU, Rope(), _SOME_PADDING),
    _EMBEDDINGS
    | in_layers(
        {
            **common.ATTENTION,
            **common.gated_mlp("mlp"),
            "post_attention_layernorm": "attn_output_norm",
            "post_mlp_layernorm": "layer_output_norm",
        },
        "layers",
    ),
)


MODERN_BERT = Architecture(
    "modern-bert",
    "ModernBertModel",
    (
        *_ENCODER,
        *common.EVEN_HEAD_SIZE,
        common.EitherEpsilon("norm_eps"),
        Key("attention.sliding_window", "local_attention"),
        replace(common.sliding_layers(3), shift=0),
        RopeByLayerType(local_theta=10000.0),
        Choice(
            "hidden_activation", "hidden_activation", {name: name for name in ("gelu", "silu", "gelu_pytorch_tanh")}
        ),
        Fixed(attention_bias=False, mlp_bias=False, norm_bias=False),
        Revealed(cls_token_id=lambda file, c: None, sep_token_id=lambda file, c: None),  # not the class's own
    ),
    {"embeddings.tok_embeddings": "token_embd", "embeddings.norm": "token_embd_norm", "final_norm": "output_norm"}
    | in_layers(
        {
            "attn_norm": "attn_norm",
            "attn.Wqkv": "attn_qkv",
            "attn.Wo": "attn_output",
            "mlp_norm": "ffn_norm",
            "mlp.Wi": "ffn_up",
            "mlp.Wo": "ffn_down",
        },
        "layers",
    ),
    spare=("cls.weight", "cls.norm.weight"),  # of the head that predicts masked tokens
)

MODERN_BERT_CLASSIFIER = Architecture(
    "modern-bert",
    "ModernBertForSequenceClassification",
    (
        *MODERN_BERT.settings,
        Labels(),
        Choice("classifier.pooling_type", "classifier_pooling", {name: POOLING[name] for name in ("mean", "cls")}),
        Choice("classifier.activation", "classifier_activation", {name: name for name in ("gelu", "silu", "tanh")}),
        Fixed(classifier_bias=False),
    ),
    _under("model", MODERN_BERT.modules) | {"head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"},
    applies=has_classifier,
)

ARCHITECTURES = (POOLERLESS_CLASSIFIER, BERT_CLASSIFIER, BERT, NOMIC_BERT, MODERN_BERT_CLASSIFIER, MODERN_BERT)
