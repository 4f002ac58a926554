"""Speculative decoding in `generate`: `use_mtp`, `prompt_lookup_num_tokens` and `assistant_model`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from torch_gguf.hf.decoding import cache_rows
from torch_gguf.hf.decoding.batch import Batch, Row, Runner
from torch_gguf.hf.decoding.drafters import AssistantDrafter, NgramDrafter, PredictionDrafter, drafter_for
from torch_gguf.hf.decoding.drafting import WIDEST, Drafter, Drafting
from torch_gguf.hf.decoding.generation import Generation
from torch_gguf.hf.decoding.loop import Loop, decode
from torch_gguf.hf.fused.hooks import has_hooks, is_hooked
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES, find_cache, is_stock_cache
from torch_gguf.hf.fused.overflow import OverflowGuard

_OF_STEPS = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_OF_PROMPTS = ("mm_", "pixel_", "image_")  # how the names of the arguments start that no later step needs
_OTHER_METHODS = "assistant_early_exit", "assistant_ensemble_weight", "speculation_type"


class Drafts:
    """Keeps a model's runners and its prediction layer from one speculative generation to the next.

    Attributes:
        load_prediction_layer: takes the model. It is None unless that model's file has such a layer.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.load_prediction_layer: Callable[[Any], Any] | None = None
        self._runners: dict[tuple[bool, bool], Runner] = {}
        self._layer: tuple[Any, Runner] | None = None

    def runner(self, replays: bool, returns_hidden: bool = False) -> Runner:
        if (replays, returns_hidden) not in self._runners:
            self._runners[replays, returns_hidden] = Runner(self.model, replays, returns_hidden)
        return self._runners[replays, returns_hidden]

    def prediction_runner(self, replays: bool) -> Runner:
        if self.load_prediction_layer is None:
            raise ValueError(
                "this model's file has no prediction layers that torch_gguf can run; "
                "draft with prompt_lookup_num_tokens or assistant_model instead of use_mtp"
            )
        model = self.model
        fits = replays, model.device, model.dtype, model.get_input_embeddings(), model.get_output_embeddings()
        if self._layer is None or self._layer[0] != fits:
            self._layer = fits, Runner(self.load_prediction_layer(model), replays)
        return self._layer[1]


def decode_with_drafts(
    twin: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    inputs_tensor: Tensor | None = None,
    assistant_model: Any = None,
    assistant_tokenizer: Any = None,
    tokenizer: Any = None,
    **inputs: Any,
) -> Any:
    """Runs speculative decoding in place of transformers' `_assisted_decoding`, which still takes the rare cases."""
    config, drafts = generation_config, twin._drafts
    replays = isinstance(vars(twin).get("forward"), Generation) and not config.disable_compile
    usual = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
    uses_layer = getattr(config, "use_mtp", False) and config.prompt_lookup_num_tokens is None
    layer = drafts.prediction_runner(replays) if uses_layer else None
    if drafts.runner(replays).needs_single_tokens:  # It would forget its state in checking a draft.
        return decode(twin, *usual, **inputs)
    is_other = assistant_tokenizer or any(getattr(config, name, None) for name in _OTHER_METHODS)
    if is_other or synced_gpus or not (replays or layer) or not _is_usual(drafts, input_ids, config, inputs):
        if layer:  # transformers would look for it in a checkpoint. Without drafts the tokens are the same.
            return decode(twin, *usual, **inputs)
        others = inputs_tensor, assistant_model, assistant_tokenizer, tokenizer
        return super(type(twin), twin)._assisted_decoding(*usual, *others, **inputs)  # type: ignore[misc]

    drafter: Drafter
    if layer:
        drafter, longest = PredictionDrafter(layer), config.num_assistant_tokens
    elif (longest := config.prompt_lookup_num_tokens) is not None:
        drafter = NgramDrafter(config.max_matching_ngram_size or 2, is_eager=True)
    else:
        drafter = drafter_for(drafts.model, assistant_model, _runner_of(assistant_model))()
        longest = assistant_model.generation_config.num_assistant_tokens
    runner = drafts.runner(replays, returns_hidden=isinstance(drafter, PredictionDrafter | AssistantDrafter))
    loop = _DraftingLoop(twin, input_ids, logits_processor, stopping_criteria, config, streamer, inputs)
    with contextlib.closing(drafter):
        return loop.run_with(runner, Drafting(drafter, int(longest or WIDEST)))


def _runner_of(assistant: Any) -> Runner:
    generate = vars(assistant).get("generate")
    drafts = getattr(generate, "drafts", None) or Drafts(assistant)
    return drafts.runner(getattr(generate, "replays", False) and not has_hooks(assistant, besides=OverflowGuard))


def _is_usual(drafts: Drafts, ids: Tensor, config: Any, inputs: dict[str, Any]) -> bool:
    """Whether our loop can take this call: one unpadded sequence, the default cache, and no hook on the model."""
    model, cache, mask = drafts.model, find_cache(inputs), inputs.get("attention_mask")
    others = [name for name, value in inputs.items() if value is not None and name not in _OF_STEPS]
    has_images = hasattr(model.config, "vision_config")
    return (
        len(ids) == 1
        and type(cache) is DynamicCache
        and is_stock_cache(cache)
        and (mask is None or (mask.shape == ids.shape and bool(mask.all())))
        and all(name.startswith(_OF_PROMPTS) or (name == "token_type_ids" and has_images) for name in others)
        and not (config.output_attentions or config.output_hidden_states or config.prefill_chunk_size)
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        and not any(is_hooked(part, besides=OverflowGuard) for part in (model, model.base_model, model.get_decoder()))
        and drafts.runner(replays=False).rope_switch == sys.maxsize
    )


class _DraftingLoop(Loop):
    """The decoding loop with drafts. Each token still goes through the sampler, the criteria and the streamer."""

    def run_with(self, runner: Runner, drafting: Drafting) -> Any:
        self._ids: list[int] = self._prompt[0].tolist()
        model, keeper = runner.for_prompt()
        row = Row(cache_rows.make_buffered(find_cache(self._inputs)), len(self._ids))
        if (positions := self._inputs.get("position_ids")) is not None:
            row.offset = int(positions.flatten()[-1]) + 1 - row.length
        self._append_token(model._prefill(self._prompt, self._config, self._inputs).logits[0, -1])
        cache_rows.make_buffered(row.cache)  # A prompt may add layers.
        if keeper:
            drafting.drafter.add_hidden_states(self._ids, keeper.hidden, row.length)
        with contextlib.closing(Batch(runner, [row])) as batch:
            batch.calls_user = self._calls_user or bool(self.sampler.in_python)
            while not self._is_over:
                room = int(min(self._stopping.max_length, sys.maxsize)) - len(self._ids)
                drafting.step(batch, self._ids, self._append_token, room)
            if self._config.return_dict_in_generate or getattr(row.cache, "_is_user_defined", False):
                batch.catch_up(self._ids)
        return self._result(len(self._ids))

    def _append_token(self, logits: Tensor) -> bool:
        """Samples the next token from these logits, and returns whether the generation goes on."""
        self.sampler.prepare()
        self._choose(logits[None])
        self._ids += (tokens := self.sampler.read())
        self._is_over = self._has_ended(tokens, len(self._ids))
        return not self._is_over
