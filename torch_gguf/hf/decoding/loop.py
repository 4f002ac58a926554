"""The loop of greedy and sampled decoding, in place of transformers' own, which takes milliseconds for each token."""

import dataclasses
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMixin

from torch_gguf.hf.decoding import cuda_graph
from torch_gguf.hf.decoding.generation import Generation
from torch_gguf.hf.decoding.sampler import Sampler, is_stock_call
from torch_gguf.hf.fused.hooks import has_hooks
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES, find_cache
from torch_gguf.hf.fused.overflow import OverflowGuard
from torch_gguf.hf.fused.stock import code_of, package_of

_INPUT_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
# A family's own version of those cannot look at the text's length, as Phi-3's does, if it uses only these names.
_PASSING_ON = {"super", *_INPUT_METHODS, "config", "num_logits_to_keep"}
_GUIDANCE = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
_CACHE_FIELD = next(field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput) if field.name in CACHE_NAMES)


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Runs greedy or sampled decoding in place of transformers' `_sample`, which still takes the rare cases."""
    config, stock = generation_config, super(type(model), model)._sample  # type: ignore[misc]
    for processor in logits_processor:
        if type(processor) is _GUIDANCE and processor.model is model:  # Its calls have a cache of their own,
            processor.model = model._drafts.model  # so the original replays them, as plain ones.
    is_rare = synced_gpus or config.output_attentions or config.output_hidden_states
    is_stock = stock.__func__ is GenerationMixin._sample and package_of(stock.__func__) == "transformers"
    if is_rare or not (is_stock and model_kwargs["use_cache"] and input_ids.dim() == 2):
        return stock(input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs)
    return Loop(model, input_ids, logits_processor, stopping_criteria, config, streamer, model_kwargs).run()


class _Stopping:
    """Decides which rows have ended. It checks the usual criteria on the host, and calls the others."""

    def __init__(self, criteria: Any, batch: int) -> None:
        self.ends: list[int] = []
        self.max_length = float("inf")
        self.others = transformers.StoppingCriteriaList()
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.has_ended = [False] * batch
        for criterion in criteria:
            kind = type(criterion) if is_stock_call(criterion) else None
            if kind is transformers.EosTokenCriteria:
                self.ends += criterion.eos_token_id.flatten().tolist()
            elif kind is transformers.MaxLengthCriteria:
                self.max_length, self._limit = min(self.max_length, criterion.max_length), criterion
            else:
                self.others.append(criterion)

    def is_over(self, tokens: list[int], length: int, loop: "Loop") -> bool:
        self.has_ended = [ended or token in self.ends for ended, token in zip(self.has_ended, tokens, strict=True)]
        if self.others:
            stops = self.others(loop.ids(length), loop.scores)
            self.has_ended = [ended or stop for ended, stop in zip(self.has_ended, stops.tolist(), strict=True)]
            if self.pads and any(self.has_ended):
                loop.sampler.state.finished.copy_(torch.tensor(self.has_ended, device="cpu"))
        if self.max_length < float("inf") and length - 1 == self._limit.max_position_embeddings:
            self._limit(loop.ids(length), None)  # which warns that the model's context is exceeded
        return length >= self.max_length or all(self.has_ended)


class Loop:
    """One generation: prefills the prompt, and then replays steps and samples until a criterion stops it."""

    def __init__(
        self, model: Any, prompt: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, inputs: Any
    ) -> None:
        self._model, self._prompt, self._config, self._streamer, self._inputs = model, prompt, config, streamer, inputs
        self._stopping = _Stopping(criteria, len(prompt))
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        keeps_scores = self.scores is not None or type(processors) is not transformers.LogitsProcessorList
        self._processors = processors if keeps_scores else None
        ends = self._stopping.ends
        self.sampler = Sampler(prompt.to(model.device), processors, config.do_sample, keeps_scores, ends, padding)
        self._generation = _repeatable_generation(model)
        self._calls_user = bool(self._stopping.others) or not _is_plain(streamer)
        self._skipped = 0  # tokens for which `inputs` have not been updated

    def ids(self, length: int) -> Any:
        return self.sampler.state.sequences[:, :length].to(self._prompt.device, self._prompt.dtype, copy=True)

    @property
    def _reads_logits(self) -> bool:
        """Whether Python processes or keeps each token's logits, so that sampling cannot end the replayed step."""
        return bool(self.sampler.in_python) or self.scores is not None or self._logits is not None

    def run(self) -> Any:
        is_first = not self._config.is_assistant
        self._take(self._model._prefill(self._prompt, self._config, self._inputs, is_first_iteration=is_first))
        # A GPU starts on the next token before the host has seen this one, unless Python has a say between them.
        may_run_ahead = cuda_graph.is_graphed(self._model.device) and not (self._calls_user or self._reads_logits)
        while True:
            length = self.sampler.length
            wants_more = may_run_ahead and length < self._stopping.max_length and self._can_be_dropped()
            is_ahead = wants_more and self._repeat(commits=False)
            if self._has_ended(self.sampler.read(), length):
                return self._result(length)
            if is_ahead:
                self._commit()
            elif not self._repeat(commits=True):
                self._call_forward()

    def _has_ended(self, tokens: list[int], length: int) -> bool:
        """Hands each row's newest token to the criteria and the streamer, and returns whether all rows have ended."""
        is_over = self._stopping.is_over(tokens, length, self)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        return is_over

    def _can_be_dropped(self) -> bool:
        """Whether a step that runs ahead, and proves to be past the end, would leave no trace that the caller sees."""
        if self._generation is None or self._generation.runs_python:
            return False
        is_seen = self._config.return_dict_in_generate or getattr(find_cache(self._inputs), "_is_user_defined", False)
        return not (self._generation.has_states and is_seen and self._stopping.ends)

    def _repeat(self, commits: bool) -> bool:
        """Makes the next token by replaying the last step, if nothing has changed."""
        if self._generation is None or has_hooks(self._model, besides=OverflowGuard):  # The sampler sees NaN too.
            return False
        sampler = self.sampler
        sampler.prepare()
        is_fused = not self._reads_logits
        finish, calls_user = sampler.call_on if is_fused else None, self._calls_user or bool(sampler.in_python)
        step = self._generation.replay_next(find_cache(self._inputs), sampler.state.next_ids, finish, calls_user)
        if step is None:
            return False
        if commits:
            self._commit()
        sampler.note_appended() if is_fused else self._choose(step.logits)
        return True

    def _commit(self) -> None:
        assert self._generation is not None
        self._generation.commit()
        self._skipped += 1

    def _call_forward(self) -> None:
        """Makes the next token by an ordinary call of the model, with the inputs that transformers prepares."""
        model = self._model
        for _ in range(self._skipped):
            self._update_inputs({})
        self._skipped = 0
        inputs = model.prepare_inputs_for_generation(
            self.ids(self.sampler.length), next_sequence_length=1, **self._inputs
        )
        self._take(model(**inputs, return_dict=True))

    def _update_inputs(self, outputs: Any) -> None:
        self._inputs = self._model._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=self._model.config.is_encoder_decoder
        )

    def _take(self, outputs: Any) -> None:
        self._update_inputs(outputs)
        self.sampler.prepare()
        self._choose(outputs.logits[:, -1])

    def _choose(self, logits: Tensor) -> None:
        sampler = self.sampler
        if self._reads_logits:
            raw = logits.to(self._prompt.device, torch.float32, copy=True)
            processors = self._processors or transformers.LogitsProcessorList(sampler.in_python)
            logits = processors(self.ids(sampler.length), raw)
            self.scores = None if self.scores is None else (*self.scores, logits)
            self._logits = None if self._logits is None else (*self._logits, raw)
        sampler.append(logits)

    def _result(self, length: int) -> Any:
        if self._streamer is not None:
            self._streamer.end()
        sequences = self.ids(length).long()
        if not self._config.return_dict_in_generate:
            return sequences
        cache = {_CACHE_FIELD: find_cache(self._inputs)}
        kind = GenerateEncoderDecoderOutput if self._model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        return kind(sequences=sequences, scores=self.scores, logits=self._logits, **cache)


def _is_plain(streamer: Any) -> bool:
    """Whether a streamer is absent or stock, and so cannot change the model between steps."""
    is_text = type(streamer) in (transformers.TextStreamer, transformers.TextIteratorStreamer)
    is_stock = is_text and code_of(type(streamer), "put").is_stock and "put" not in vars(streamer)
    return streamer is None or (is_stock and "on_finalized_text" not in vars(streamer))


def _repeatable_generation(model: Any) -> Generation | None:
    """Returns the model's `Generation` if each step's inputs are the last one's, one position on. Otherwise None."""
    for name in _INPUT_METHODS:
        methods = [vars(kind)[name] for kind in type(model).__mro__ if name in vars(kind)]
        if name in vars(model) or any(package_of(method) != "transformers" for method in methods):
            return None
        if not all(_PASSING_ON.issuperset(inspect.unwrap(method).__code__.co_names) for method in methods[:-1]):
            return None
    forward = vars(model).get("forward")
    return forward if isinstance(forward, Generation) else None
