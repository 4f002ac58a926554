"""Several turns with a model, in which each token is read once."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torch_gguf.hf.decoding.streaming import stream
from torch_gguf.hf.fused.kv_cache import BufferedLayer, BufferedWindowLayer
from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.hf.tokenizer.prompting import Prompt, encode_chat


class Conversation:
    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerFast, images: Images | None, system: str | None
    ) -> None:
        if not tokenizer.chat_template:
            raise ValueError("this file has no chat template; use `generate` to continue a text")
        self._model, self._tokenizer, self._images = model, tokenizer, images
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._cache: dict[str, Any] = {}  # under the name of its argument
        self._cached_ids: list[int] = []

    def answer(self, message: str, write: Callable[[str], None], **settings: Any) -> None:
        """Passes the answer to `write` as it comes, and keeps both for the next turn."""
        messages = [*self._messages, {"role": "user", "content": message}]
        prompt = encode_chat(self._tokenizer, messages, self._images)
        if cache := self._cache_for(prompt.ids):
            prompt = Prompt(prompt.ids)  # The images are in the cache.
        answer = stream(self._model, self._tokenizer, prompt, write, **settings, **cache)
        self._messages = [*messages, {"role": "assistant", "content": answer.text}]
        self._cache, self._cached_ids = answer.cache, [*prompt.ids, *answer.ids[:-1]]

    def _cache_for(self, prompt: list[int]) -> dict[str, Any]:
        """The cache, cut back to what the prompt starts with. A template may trim an answer, or drop its reasoning."""
        if self._model.config.is_encoder_decoder:
            return {}
        pairs = list(zip(self._cached_ids, prompt[:-1], strict=False))
        shared = next((i for i, (cached, wanted) in enumerate(pairs) if cached != wanted), len(pairs))
        if self._images and self._model.config.image_token_id in prompt[shared:]:
            return {}
        if surplus := len(self._cached_ids) - shared:
            for cache in self._cache.values():
                if not shared or not all(map(_can_go_back, cache.layers)):
                    return {}
                cache.crop(-surplus)
        return self._cache


def _can_go_back(layer: Any) -> bool:
    """A recurrent state cannot, and nor can a sliding window that has moved on."""
    if type(layer) in (DynamicSlidingWindowLayer, BufferedWindowLayer):
        return layer.get_seq_length() < layer.sliding_window
    return type(layer) in (DynamicLayer, BufferedLayer)
