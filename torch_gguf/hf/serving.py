"""transformers' own server, over our loader and the recorded decoding step."""

from pathlib import Path
from typing import Any

import fastapi  # noqa: F401  (so that its absence is an error here)
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from torch_gguf.hf.api import from_pretrained
from torch_gguf.hf.decoding.compile import compile
from torch_gguf.hf.decoding.generation import device_obstacle
from torch_gguf.hf.tokenizer import load_tokenizer
from torch_gguf.tensor.packed import Precision


def serve(source: str, host: str, port: int, device: str, dtype: str, precision: Precision, lora: Path | None) -> None:
    """Runs until it is stopped. A request that names another model is refused."""
    loader = _Loader(source, device, dtype, precision, lora)

    class Server(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader = loader
            super().run(*args, **kwargs)

    Server(force_model=source, host=host, port=port)


class _Loader(ModelLoader):
    """Loads the one source, whatever the server calls it. The model runs in a process of its own, which gets a copy."""

    def __init__(self, source: str, device: str, dtype: str, precision: Precision, lora: Path | None) -> None:
        super().__init__(device, dtype)
        self._source, self._precision, self._lora = source, precision, lora

    def load_config(self, model_id: str) -> Any:
        model, _ = self._load()  # which only maps the file
        if not model.can_generate():
            raise ValueError(f"this model is an encoder, {type(model).__name__}, which generates no text")
        return model.config, model.generation_config

    def load_processor(self, model_id: str) -> Any:
        return (self._lora and self._load()[1]) or load_tokenizer(self._source)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        model, own = self._load(dtype=self.dtype, device_map=self.device, precision=self._precision)
        return model if device_obstacle(model) else compile(model), own or load_tokenizer(self._source)

    def _load(self, **options: Any) -> tuple[Any, Any]:
        """The model, and the adapter's tokenizer if it brings one."""
        if self._lora is None:
            return from_pretrained(self._source, **options), None
        from torch_gguf.hf.adapters.applying import apply_adapter, open_adapter  # PEFT is optional.

        adapter = open_adapter(self._lora)
        model = from_pretrained(self._source, mmproj=adapter.changes_towers, **options)
        return model, apply_adapter(model, adapter).tokenizer
