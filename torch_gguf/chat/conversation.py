"""Several turns with a model, in which each token is read once."""

from collections.abc import Callable

from torch_gguf.chat.choosing import Sampling
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.job import Job, Request
from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.hf.tokenizer.prompting import Prompter


class Conversation:
    """A chat with one user. The `images` go with the first message.

    The engine needs a prefix cache, or it reads all turns again.
    """

    def __init__(self, engine: Engine, prompter: Prompter, images: Images | None, system: str | None) -> None:
        if not prompter.tokenizer.chat_template:
            raise ValueError("this file has no chat template; use `generate` to continue a text")
        self._engine, self._prompter, self._images = engine, prompter, images
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, message: str, write: Callable[[str], None], sampling: Sampling, max_tokens: int) -> Job:
        """Passes the answer to `write` as it comes, and keeps both for the next turn."""
        messages, images, pieces = [*self._messages, {"role": "user", "content": message}], self._images, list[str]()

        def keep(piece: str) -> None:
            pieces.append(piece)
            write(piece)

        prompt = self._prompter.chat(images.placed_in(messages) if images else messages, images)
        job = self._engine.answer(Request(prompt, sampling, max_tokens), keep)
        self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        return job
