"""The setting that models with a classifier share."""

import torch

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config, Recoded

POOLING = {"none": 0, "mean": 1, "cls": 2, "lasttoken": 3, "rank": 4}  # the values of `pooling_type`
HEAD = "cls.output.weight"


def has_classifier(file: Contents) -> bool:
    return file.has(HEAD)


class Labels:
    """The names of the classes. A reranker has one or two."""

    _KEY = "classifier.output_labels"

    def read(self, file: Contents, config: Config) -> None:
        count = file.rows(HEAD, 1)
        labels = file.list_of(self._KEY, str, [f"LABEL_{index}" for index in range(count)])
        if len(labels) != count:
            raise GGUFError(f"the file names {len(labels)} classes, but {HEAD!r} has {count}")
        config.id2label, config.label2id = dict(enumerate(labels)), {label: i for i, label in enumerate(labels)}

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._KEY] = [str(label) for _, label in sorted(config.id2label.items())]
        file.keys["pooling_type"] = POOLING["rank"]


# llama.cpp takes a softmax over Qwen3's classes. Against a second one that scores zero, that is the first's sigmoid.
WITH_ZERO_ROW = Recoded(lambda stored: stored[:1], lambda weight, c: torch.cat([weight, torch.zeros_like(weight)]))


class OneLabel(Labels):
    """The name of the only class, in a file whose head is `WITH_ZERO_ROW`."""

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        config.id2label, config.label2id = {0: config.id2label[0]}, {config.id2label[0]: 0}

    def write(self, config: Config, file: Draft) -> None:
        super().write(config, file)
        file.keys[self._KEY].append(f"not {file.keys[self._KEY][0]}")
