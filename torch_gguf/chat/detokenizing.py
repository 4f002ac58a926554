"""An answer's text, piece by piece, up to a stop string."""

from collections.abc import Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT = 8  # tokens of the prompt, after which the answer keeps the space that starts it


class TextStream:
    """Decodes each token once. It holds back unfinished characters, and text that may become a stop string.

    Args:
        backend: the `tokenizers` library's tokenizer.
        hidden: tokens that give no text.
    """

    def __init__(self, backend: Any, prompt: list[int], hidden: Collection[int], stops: Sequence[str]) -> None:
        self._backend, self._hidden, self._stops = backend, hidden, stops
        self._restart()
        if not any([self._decode(token) for token in prompt[-_CONTEXT:]][-1:]):
            self._restart()  # It would hand over the prompt's end later.
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """Takes a token, and returns the text that is now certain."""
        text = "" if token in self._hidden else self._decode(token)
        return self._before_stop(text) if text and self._stops else text

    def finish(self) -> str:
        """Returns the text that was held back, except the bytes of an unfinished character."""
        if self.has_stopped:
            return ""
        text = self._before_stop(self._backend.decode(self._undecoded, False).rstrip("\N{REPLACEMENT CHARACTER}"))
        return text + self._held

    def _restart(self) -> None:
        self._decoder, self._undecoded = DecodeStream(skip_special_tokens=False), list[int]()

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._backend, token) or ""
        except Exception:  # A stray byte made it decode earlier bytes otherwise.
            text = self._backend.decode(self._undecoded, False)
            self._restart()
        if text:
            self._undecoded = []
        return text

    def _before_stop(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
