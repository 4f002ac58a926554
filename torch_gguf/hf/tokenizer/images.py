"""The images that a user shows a model along with a message."""

import copy
from typing import Any, NamedTuple


class Images(NamedTuple):
    processor: Any
    pictures: list[Any]

    def placed_in(self, messages: list[dict[str, str]]) -> list[dict[str, Any]]:
        """The messages as lists of parts, with the images before the user's first."""
        parts = [[{"type": "text", "text": message["content"]}] for message in messages]
        first = next(index for index, message in enumerate(messages) if message["role"] == "user")
        parts[first][:0] = [{"type": "image"}] * len(self.pictures)
        return [message | {"content": own} for message, own in zip(messages, parts, strict=True)]

    def inputs(self, text: str, tokenizer: Any, is_raw: bool = False) -> dict[str, Any]:
        """The model's arguments for a text that has a placeholder for each image."""
        if (count := text.count(placeholder := self.processor.image_token)) != len(self.pictures):
            whose = "the prompt" if is_raw else "the file's chat template"
            raise ValueError(
                f"{whose} has {count} places for {len(self.pictures)} images; with --raw, write {placeholder} for each"
            )
        processor = copy.copy(self.processor)
        processor.tokenizer = tokenizer
        inputs = processor(text=[text], images=[self.pictures], add_special_tokens=is_raw, return_tensors="pt")
        return dict(inputs)
