"""`enable`: makes the tools that take a model's name load GGUF through this package."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import wrapt

_HOOKS = {
    "transformers.modeling_utils:PreTrainedModel.from_pretrained": "auto:model",
    "transformers.models.auto.configuration_auto:AutoConfig.from_pretrained": "auto:config",
    "transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained": "auto:tokenizer",
    "transformers.models.auto.processing_auto:AutoProcessor.from_pretrained": "auto:processor",
    "transformers.models.auto.modeling_auto:AutoModelForImageTextToText.from_pretrained": "auto:multimodal",
    "transformers.models.auto.modeling_auto:AutoModelForMultimodalLM.from_pretrained": "auto:multimodal",
    "transformers.utils.hub:cached_files": "auto:cached_files",
    "sentence_transformers.base.model:BaseModel.__init__": "sentences:construct",
    "sentence_transformers:SentenceTransformer.__init__": "auto:sentence_model",
    "sentence_transformers:CrossEncoder.__init__": "auto:sentence_model",
    "accelerate.utils.modeling:compute_module_sizes": "sizes:module_sizes",
    "accelerate.utils:compute_module_sizes": "sizes:module_sizes",
}
_in_force: set["_Enabled"] = set()


class _Enabled:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _in_force.discard(self)


def enable() -> _Enabled:
    """Makes transformers load GGUF models packed, by name. Any other name loads as before.

    That covers the Auto classes for models, configs, tokenizers and processors, each model's own `from_pretrained`,
    `pipeline`, and what is built on those, such as TRL, PEFT, lm-eval and sentence-transformers.

    Returns:
        A context manager, which ends the effect. Without `with`, it lasts.

    Example:
        >>> with tg.enable():
        ...     model = transformers.AutoModelForCausalLM.from_pretrained("model.gguf")
    """
    _install()
    _in_force.add(enabled := _Enabled())
    return enabled


@functools.cache
def _install() -> None:
    """Wraps each function once its module is imported, so that no library is loaded for nothing."""
    for target, hook in _HOOKS.items():
        module, name = target.split(":")
        wrap = functools.partial(wrapt.wrap_function_wrapper, name=name, wrapper=functools.partial(_call, hook))
        wrapt.register_post_import_hook(wrap, module)


def _call(hook: str, stock: Callable[..., Any], owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _in_force:
        return stock(*args, **kwargs)
    return pkgutil.resolve_name(f"{__name__}.{hook}")(stock, owner, *args, **kwargs)
