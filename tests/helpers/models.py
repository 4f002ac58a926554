"""Tiny models and tokenizers for the tests of the loader, and the way to llama.cpp's programs."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

import torch_gguf as tg

VOCAB_SIZE = 448
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "Hello, world! It's 2024 and I'LL pay $1,234.5678 for 1000000 of them.",
    "  leading and trailing   spaces  ",
    "lines\r\nwith CRLF\r\n\r\n\tand tabs\n\n\n",
    "naïve CAFÉS, ПриветМир, 中文字符, 日本語のテキスト, 한국어, नमस्ते, مرحبا 🦙🏳️‍🌈",
    "def camelCase(x):\n        return x**2 // 3  # done...\n",
    "a" + " " * 37 + "b" + "-" * 23 + "=" * 41,
]


def peer(*parts):
    """A path under the folder where llama.cpp was built, which may hold a glob."""
    folder = Path(os.environ.get("TORCH_GGUF_PEERS", Path.home() / ".cache/torch-gguf-peers"))
    found = sorted(folder.glob("/".join(parts)))
    if not found:
        stop = pytest.fail if "TORCH_GGUF_PEERS" in os.environ else pytest.skip
        stop(f"there is no {'/'.join(parts)} in {folder}; .ci/llama-cpp makes it")
    return found[0]


def run_llama_cpp(program, *arguments, until=b""):
    """A program may exit before its logger has written everything, so it runs again until it prints the pattern."""
    command = [peer("build/bin", program), *map(str, arguments)]
    for _ in range(20):
        printed = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
        if re.search(until, printed):
            break
    return printed


def llama_tokenize(model, text, folder):
    (folder / "text").write_bytes(text.encode())
    return json.loads(run_llama_cpp("llama-tokenize", "-m", model, "-f", folder / "text", "--ids", "--no-escape"))


def tiny_model(family="Llama", **settings):
    """A random model whose matrices Q8_0 holds exactly, with attention sharp enough to show a wrong rotation."""
    torch.manual_seed(0)
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 0.01,
    }
    config = getattr(transformers, f"{family}Config")(**(shape | settings))
    return randomized(getattr(transformers, f"{family}ForCausalLM")(config))


def randomized(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # each token's experts
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():
            continue
        elif name.endswith(("A_log", "dt_bias")):  # a slow decay, so that a recurrent state matters
            tensor.uniform_(-3, 0)
        elif tensor.dim() > 1 and not name.endswith("norm.weight"):
            tensor.copy_(torch.randint(-1, 2, tensor.shape) * 127 / 1024)
        else:
            tensor.normal_(0 if name.endswith("bias") else 1, 0.25)
    return model.eval().requires_grad_(False)


_saved = {}


def saved_once(path, make, *arguments, **settings):
    """Writes the model that `make` gives as Q8_0. A second time, it only repeats the bytes and torch's random state."""
    if (key := repr((make, arguments, settings))) not in _saved:
        tg.save_model(make(*arguments, **settings), path, None, "Q8_0", torch_only=True)
        _saved[key] = path.read_bytes(), torch.get_rng_state()
        return path
    contents, state = _saved[key]
    path.unlink(missing_ok=True)  # A model may have mapped it.
    path.write_bytes(contents)
    torch.set_rng_state(state)
    return path


def tiny_file(folder, family="Llama", tokenizer=None, **settings):
    path = folder / f"{family}.gguf"
    if tokenizer is None:
        return saved_once(path, tiny_model, family, **settings)
    return tg.save_model(tiny_model(family, **settings), path, tokenizer, "Q8_0", torch_only=True)


def exact(path, **options):
    return tg.from_pretrained(path, precision="exact", **options)


def edited(path, metadata=(), tensors=(), name="edited.gguf"):
    """A copy of a file with some keys and tensors replaced, or removed where the new value is None."""
    contents = [tg.load_file(path) | dict(tensors), tg.GGUFFile(path).metadata | dict(metadata)]
    tensors, metadata = ({key: value for key, value in part.items() if value is not None} for part in contents)
    tg.save_file(tensors, path.with_name(name), metadata)
    return path.with_name(name)


def random_ids(*shape):
    return torch.randint(3, VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(sum(shape)))


def byte_level_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator(TEXTS, trainer)
    backend.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[1], eos_token=special[0], chat_template=CHAT_TEMPLATE
    )


def sentencepiece_tokenizer():
    """Built as Llama 2's tokenizer.json is."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(TEXTS[:3], trainers.BpeTrainer(vocab_size=400, special_tokens=reserved))
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
