"""`Importance`: how large each matrix's inputs are on real text, column by column, and llama.cpp's file for that."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile, PendingTensor, write_file
from torch_gguf.file.header import MAGIC
from torch_gguf.formats import PLAIN_TYPES
from torch_gguf.hf.architectures.aliases import as_saved
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.architectures.table import Layout
from torch_gguf.hf.architectures.transforms import Cut, Reordered
from torch_gguf.hf.calibration.imatrix_dat import read_entries
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.loading.rotation import Basis, read_rotation
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.internals.of_transformers import gate_of
from torch_gguf.nn.experts import PackedExperts, is_experts, routed_rows
from torch_gguf.pickling import PickledByKey
from torch_gguf.quantization.in_place import LAYERS
from torch_gguf.tensor.matmul import expert_linear

_SUMS, _COUNTS = ".in_sum2", ".counts"

_ByBasis = dict[Basis | None, list[str]]  # the names of the matrices that share an input


class Importance(PickledByKey, Mapping[str, Tensor]):
    """An importance matrix: how large each matrix's inputs are on real text, column by column.

    It maps a file's name for a matrix to the mean square of its input: `[columns]`, or `[experts, columns]` for a
    stack. `collect` and `load` make one, and `save_model` and `quantize` spend their precision by it.

    Example:
        >>> columns = tg.Importance.load("imatrix.gguf")["blk.0.ffn_down.weight"]
    """

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # [matrices, columns]
        self._counts: dict[str, Tensor] = {}  # [matrices, 1]
        self._metadata: dict[str, Any] = {"general.type": "imatrix"}

    def __getitem__(self, name: str) -> Tensor:
        counts = self._counts[name]  # an expert that no token chose gives no reason to prefer any column
        return torch.where(counts > 0, self._sums[name] / counts, 1).float().squeeze(0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sums)

    def __len__(self) -> int:
        return len(self._sums)

    @classmethod
    @torch.no_grad()
    def collect(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, *, context: int = 512
    ) -> "Importance":
        """Measures the importance by running a model over a text.

        Args:
            model: a dense or packed transformers model.
            tokenizer: its tokenizer.
            text: text like that which the model will see.
            context: the tokens in each chunk of the text.

        Returns:
            The importance of each of the model's matrices.

        Raises:
            ValueError: if the text is empty, the model is not supported, or an input is not finite.

        Example:
            >>> model, tokenizer = tg.from_pretrained("model.gguf"), tg.load_tokenizer("model.gguf")
            >>> importance = tg.Importance.collect(model, tokenizer, "The sky is blue.")
        """
        model = as_saved(model)[1] if projector_of_config(model.config) else model  # its text model
        chunks = chunks_of(tokenizer, text, min(context, getattr(model.config, "max_position_embeddings", context)))
        importance, was_training = cls(), model.training
        with contextlib.ExitStack() as hooks:
            hooks.callback(model.train, was_training)
            for module, record in importance._recorders(model.eval()):
                hooks.enter_context(module.register_forward_pre_hook(record))
            for chunk in tqdm(chunks, desc="Calibrating", unit=" chunks", disable=None):
                ids = torch.tensor([chunk], device="cpu" if model.device.type == "meta" else model.device)
                has_decoder = model.can_generate() and model.config.is_encoder_decoder
                model(input_ids=ids, **({"decoder_input_ids": ids} if has_decoder else {}), use_cache=False)
        if broken := [name for name, sums in importance._sums.items() if not sums.isfinite().all()]:
            raise ValueError(f"the input of {broken[0]} holds NaN or infinity")
        importance._metadata |= {
            "imatrix.datasets": ["text"],
            "imatrix.chunk_count": len(chunks),
            "imatrix.chunk_size": len(chunks[0]),
        }
        return importance

    @classmethod
    @contextlib.contextmanager
    def recording(cls, module: nn.Module) -> Iterator["Importance"]:
        """Measures the importance of any module's linear layers and convolutions while you run it, for `quantize_`.

        Args:
            module: any module.

        Returns:
            A context manager. It gives the importance, by the names of the module's parameters.

        Example:
            >>> network = torch.nn.Sequential(torch.nn.Linear(256, 64))
            >>> with tg.Importance.recording(network) as importance:
            ...     out = network(torch.randn(8, 256))
            >>> network = tg.quantize_(network, "Q4_K", importance=importance)
        """
        importance = cls()
        with contextlib.ExitStack() as hooks:
            for path, layer in module.named_modules():
                if isinstance(layer, LAYERS) and not isinstance(layer, nn.Embedding):
                    record = functools.partial(importance._record_layer, f"{path}.weight".lstrip("."))
                    hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            yield importance

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Importance":
        """Reads an importance matrix.

        Args:
            path: a file that `llama-imatrix` or `save` wrote, as GGUF or in the older form of `imatrix.dat`.

        Returns:
            The importance. The older form records no shapes, so there a stack's experts are one run of columns.

        Raises:
            GGUFError: if the file is no importance matrix, or is damaged.

        Example:
            >>> importance = tg.Importance.load("imatrix.gguf")
        """
        importance = cls()
        with open(path, "rb") as file, naming(os.fspath(path)):
            old = None if file.read(len(MAGIC)) == MAGIC else read_entries(file)
        if old:
            entries = {name: (sums, torch.tensor([float(chunks)])) for name, (sums, chunks) in old.items()}
            chunks = max(chunks for _, chunks in old.values())
            importance._metadata |= {
                "imatrix.datasets": ["text"],
                "imatrix.chunk_count": chunks,
                "imatrix.chunk_size": 1,
            }
        else:
            importance._metadata, entries = _read_gguf(GGUFFile(path))
        with naming(os.fspath(path)):
            for name, (sums, counts) in entries.items():
                if not counts.numel() or counts.numel() != sums.shape[:-1].numel():
                    raise GGUFError(f"the counts of {name!r:.100} are missing, or do not fit its sums")
                if not all(
                    each.dtype == torch.float32 and each.isfinite().all() and (each >= 0).all()
                    for each in (sums, counts)
                ):
                    raise GGUFError(f"the importance of {name!r:.100} is negative, not finite or not float32")
                importance._add([name], sums.view(counts.numel(), -1), counts.view(-1, 1))
        return importance

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the importance as a GGUF file, for `llama-quantize --imatrix`.

        Args:
            path: the file to write.

        Raises:
            OSError: if it cannot be written.

        Example:
            >>> tg.Importance.load("imatrix.gguf").save("copy.gguf")
        """
        tensors = {name + _SUMS: sums for name, sums in self._sums.items()}
        tensors |= {name + _COUNTS: counts for name, counts in self._counts.items()}
        pending = {name: PendingTensor(PLAIN_TYPES["F32"], t.shape, t.float) for name, t in sorted(tensors.items())}
        write_file(path, self._metadata, pending)

    def of_tensors(self, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """The importance of those of a model's tensors that it covers. Fused tensors and their parts share theirs."""
        known = {part: name for name in self for part in _with_the_same_input(name)} | {name: name for name in self}
        found = {}
        for name, shape in shapes.items():
            if source := next((known[each] for each in (name, *_with_the_same_input(name)) if each in known), None):
                values, needed = self[source], (*shape[:-2], shape[-1])
                if values.shape == (math.prod(needed),):  # as `imatrix.dat` holds a stack's
                    values = values.view(needed)
                if values.shape not in (needed, needed[-1:]):
                    raise ValueError(f"the importance is for another model: it has {list(values.shape)} for {name}")
                found[name] = values.expand(needed)
        if not found:
            raise ValueError("the importance is for another model: it covers none of these tensors")
        return found

    def _recorders(self, model: Any) -> Iterator[tuple[nn.Module, Any]]:
        architecture, model = as_saved(model)  # whose modules are the given model's
        present = source_file_of(model).names
        _, layouts, wanted, _ = plan(architecture, model.config, present)
        # As llama-imatrix does, it measures the input that the stored matrix takes.
        bases = read_rotation(source_file_of(model).metadata, present).bases(wanted)
        for parameter, layout in layouts.items():
            path, _, attribute = parameter.rpartition(".")
            module = model.get_submodule(path)
            names = [name for name in present if set(layout.names) & set(fused_parts(name)[:1])] + list(layout.names)
            by_basis: _ByBasis = {}
            for name in names:
                by_basis.setdefault(bases.get(name if name in wanted else layout.names[0]), []).append(name)
            if is_experts(module) and attribute in ("gate_up_proj", "up_proj", "down_proj"):
                yield module, functools.partial(self._record_experts, by_basis, attribute == "down_proj", model.config)
            elif isinstance(module, nn.Linear | Conv1D) and attribute == "weight" and type(layout.cut) is Cut:
                yield module, functools.partial(self._record, by_basis, layout, model.config)

    def _record(self, names: _ByBasis, layout: Layout, config: Any, module: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2).float()
        for transform in layout.transforms:
            if isinstance(transform, Reordered) and transform.dim == 1:
                x = transform.to_file(x, config)
        for basis, own in names.items():
            self._add(own, (basis.rotate(x) if basis else x).square().sum(0, keepdim=True), torch.tensor([[len(x)]]))

    def _record_layer(self, name: str, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        kernel = getattr(layer, "kernel_size", ())
        x = (*args, *kwargs.values())[0].detach().movedim(-1 - len(kernel), -1)
        x = x.reshape(-1, x.shape[-1] // getattr(layer, "groups", 1))
        # Every tap of a convolution meets nearly the same inputs.
        sums = x.float().square().sum(0, keepdim=True).repeat_interleave(math.prod(kernel), 1)
        self._add([name], sums, torch.tensor([[len(x)]]))

    def _record_experts(
        self, names: _ByBasis, is_down: bool, config: Any, experts: Any, inputs: tuple[Tensor, ...]
    ) -> None:
        x, ids = (
            inputs[:2] if inputs[1:] else routed_rows(inputs[0], experts.num_experts, config.num_experts_per_tok)[1:]
        )
        x = (_inner(experts, x, ids) if is_down else x.unsqueeze(1)).float()
        for basis, own in names.items():
            squares = (basis.rotate(x) if basis else x).square().expand(*ids.shape, -1).flatten(0, 1)
            sums = squares.new_zeros(experts.num_experts, x.shape[-1]).index_add_(0, ids.flatten(), squares)
            self._add(own, sums, ids.flatten().bincount(minlength=experts.num_experts).unsqueeze(1))

    def _add(self, names: list[str], sums: Tensor, counts: Tensor) -> None:
        for name in names:
            self._sums[name] = sums.cpu().double() + self._sums.get(name, 0)
            self._counts[name] = counts.cpu().double() + self._counts.get(name, 0)


def _read_gguf(file: GGUFFile) -> tuple[dict[str, Any], dict[str, tuple[Tensor, Tensor]]]:
    """A file's metadata, and each matrix's sums and counts."""
    tensors = map_tensors(file)
    names = [name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)]
    if file.metadata.get("general.type") != "imatrix" or not names:
        raise GGUFError(f"{file.path}: this is not an importance matrix")
    return file.metadata, {name: (tensors[name + _SUMS], tensors.get(name + _COUNTS, torch.empty(0))) for name in names}


def chunks_of(tokenizer: Any, text: str, context: int) -> list[list[int]]:
    """Cuts a text into chunks of token ids. Each starts with BOS if texts do."""
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    start = [tokenizer.bos_token_id] if tokenizer.encode("a")[0] == tokenizer.bos_token_id else []
    if not ids or context <= len(start):
        raise ValueError(f"the calibration text is empty, or a context of {context} has no room for it")
    return [start + ids[first : first + context - len(start)] for first in range(0, len(ids), context - len(start))]


def _inner(experts: Any, x: Tensor, ids: Tensor) -> Tensor:
    """The input of the experts' `down_proj`. No hook sees the input of `down_proj`, so it is computed a second time."""
    if isinstance(experts, PackedExperts):
        return experts.inner(x, ids)
    with align_module_device(experts):
        if not hasattr(experts, "gate_up_proj"):  # Nemotron's
            return experts.act_fn(expert_linear(x.unsqueeze(1), experts.up_proj, ids))
        if not gate_of(experts):  # Llama 4's
            gate, up = expert_linear(x.unsqueeze(1), experts.gate_up_proj.mT, ids).chunk(2, -1)
            return experts.act_fn(gate) * up
        gate_up = expert_linear(
            x.unsqueeze(1), experts.gate_up_proj.mT if experts.is_transposed else experts.gate_up_proj, ids
        )
        return gate_of(experts)(gate_up + experts.gate_up_proj_bias[ids] if experts.has_bias else gate_up)


def _with_the_same_input(name: str) -> list[str]:
    return fused_parts(name) or [name.replace("gate_up_exps", part) for part in ("gate_exps", "up_exps")]
