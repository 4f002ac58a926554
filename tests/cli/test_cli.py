import io
import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from helpers.aliases import save_checkpoint
from helpers.families import FAMILIES, family_model, output
from helpers.models import TEXTS, byte_level_tokenizer, edited, exact, peer, random_ids, run_llama_cpp, tiny_model
from helpers.support import random_blocks, relative_error

import torch_gguf as tg
from torch_gguf.backends import low_rank, native_layers
from torch_gguf.cli import main
from torch_gguf.errors import printable
from torch_gguf.formats import FORMATS
from torch_gguf.hf.tokenizer import template_process
from torch_gguf.hf.tokenizer.prompting import encode_prompt
from torch_gguf.ops import checking, describe_backend


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), tiny_model(eos_token_id=[0, 2]))


@pytest.fixture(scope="module")
def path(checkpoint):
    assert main(["convert", str(checkpoint), str(checkpoint / "model.gguf")]) == 0
    return checkpoint / "model.gguf"


def expected_answer(text, tokens):
    tokenizer = byte_level_tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    answer = tiny_model(eos_token_id=[0, 2]).generate(ids, max_new_tokens=tokens)[0, ids.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize(("preset", "tolerance"), [("Q8_0", 1e-5), ("q4_0", 0.5)])
def test_convert(command, checkpoint, tmp_path, preset, tolerance):
    assert not command("convert", checkpoint, tmp_path / "a.gguf", "--preset", preset).err
    formats = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert [formats[f"{name}.weight"] for name in ("blk.1.ffn_up", "output")] == [preset.upper(), "Q8_0"]
    model, ids = tg.from_pretrained(tmp_path / "a.gguf", precision="exact"), random_ids(1, 16)
    assert relative_error(model(ids).logits, tiny_model()(ids).logits) < tolerance
    assert model.generation_config.eos_token_id == [0, 2]


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_0"])
@pytest.mark.slow
def test_llama_cpp_runs_a_converted_real_model(command, tmp_path, preset):
    command("convert", peer("models/smollm2-135m"), tmp_path / "a.gguf", "--preset", preset)
    options = ["-p", "The capital of Italy is Rome. The capital of France is", "-n", 2, "--temp", 0, "-no-cnv", "-t", 1]
    assert b"France is Paris" in run_llama_cpp("llama-completion", "-m", tmp_path / "a.gguf", *options, until=b"Paris")


def test_convert_with_every_option(command, checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("\r\n".join(TEXTS), encoding="utf-8-sig", newline="")
    options = ["--preset", "q4_k_m", "--format", "attn_[kv]=BF16", "--max-shard-size", "40K"]
    assert (
        "more"
        in command("convert", checkpoint, tmp_path / "a.gguf", *options, "--calibration", tmp_path / "text.txt").out
    )
    (first,) = tmp_path.glob("a-00001-of-*.gguf")
    assert tg.GGUFFile(first).tensors["blk.0.attn_k.weight"].format.name == "BF16"
    assert not list(tmp_path.glob(".*"))

    importance = tg.Importance.collect(tiny_model(), byte_level_tokenizer(), "\n".join(TEXTS).replace("\r\n", "\n"))
    importance.save(tmp_path / "imatrix.gguf")
    command("convert", checkpoint, tmp_path / "b.gguf", *options[:4], "--importance", tmp_path / "imatrix.gguf")
    command("convert", checkpoint, tmp_path / "c.gguf", *options[:4])
    a, b, c = (
        tg.load_file(each)["blk.0.ffn_up.weight"].blocks for each in (first, tmp_path / "b.gguf", tmp_path / "c.gguf")
    )
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_convert_names_a_calibration_text_that_is_not_utf_8(command, checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("naïve", encoding="utf-16")
    options = [checkpoint, tmp_path / "a.gguf", "--calibration", tmp_path / "text.txt"]
    assert "text.txt is not UTF-8" in command("convert", *options, status=1).err


def test_convert_from_another_gguf(command, path, tmp_path):
    command("convert", path, tmp_path / "a.gguf", "--preset", "Q4_0")
    assert tg.GGUFFile(tmp_path / "a.gguf").metadata == tg.GGUFFile(path).metadata | {"general.file_type": 2}
    assert tg.from_pretrained(tmp_path / "a.gguf").model.layers[0].mlp.up_proj.weight.format.name == "Q4_0"


QUICK = {"mixtral", "gemma4", "gpt2", "bert"}


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.exhaustive) for f in FAMILIES]
)
def test_convert_each_family(command, tmp_path, family):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model := family_model(family))
    command("convert", checkpoint, tmp_path / "a.gguf", "--torch-only")  # Some have options that llama.cpp lacks.
    assert (
        relative_error(output(exact(tmp_path / "a.gguf"), random_ids(1, 16)), output(model, random_ids(1, 16))) < 1e-4
    )


def test_convert_keeps_t5s_own_head(command, tmp_path):
    model, ids = family_model("t5", tie_word_embeddings=False), random_ids(1, 16)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    command("convert", save_checkpoint(tmp_path / "checkpoint", model), tmp_path / "a.gguf")
    assert relative_error(output(exact(tmp_path / "a.gguf"), ids), output(model, ids)) < 1e-4


def test_convert_takes_the_text_model_of_a_multimodal_checkpoint(command, tmp_path):
    text, vision = family_model("gemma3"), {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    command("convert", save_checkpoint(tmp_path / "checkpoint", whole), tmp_path / "a.gguf")
    assert relative_error(output(exact(tmp_path / "a.gguf"), random_ids(1, 16)), output(text, random_ids(1, 16))) < 1e-4


def broken_weight():
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    return model, None


def missing_weight():
    model = tiny_model()
    del model.model.norm.weight
    return model, None


def foreign_split():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tiny_model(), tokenizer


UNCONVERTIBLE = {
    "blk.1.ffn_up.weight: cannot encode NaN": broken_weight,
    "model.norm.weight": missing_weight,
    "splits text unlike": foreign_split,
    "hidden_act": lambda: (tiny_model(hidden_act="gelu"), None),
    "'dynamic'": lambda: (tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), None),
    "only 300 embeddings": lambda: (tiny_model(vocab_size=300), None),
    "'opt' are not supported": lambda: (transformers.OPTConfig(), None),
}


@pytest.mark.parametrize("cause", UNCONVERTIBLE)
def test_convert_refuses_and_keeps_the_old_file(command, tmp_path, cause):
    folder = save_checkpoint(tmp_path / "checkpoint", *UNCONVERTIBLE[cause]())
    (tmp_path / "a.gguf").write_text("old")
    assert cause in command("convert", folder, tmp_path / "a.gguf", status=1).err.splitlines()[-1]
    assert (tmp_path / "a.gguf").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--raw"], "Hello"),
        (
            ["--system", "Hi"],
            "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_generate_gives_the_original_models_answer(command, path, monkeypatch, options, text):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    output = command("generate", path, "-", "-n", 12, "--precision", "exact", "--device", "cpu", *options)
    # A random model may end in the middle of a character, which is then not shown.
    expected = printable(expected_answer(text, 12), keep="\n\t")
    assert output.out[:-1].rstrip("\N{REPLACEMENT CHARACTER}") == expected.rstrip("\N{REPLACEMENT CHARACTER}") != ""
    assert re.search(r"answer: \d+ tokens, [\d.]+ tokens/s", output.err)


def test_a_control_token_in_a_message_stays_text(path):
    tokenizer = tg.load_tokenizer(path)
    prompt = f"What does {tokenizer.eos_token} mean?"
    plain, spelled = (encode_prompt(tokenizer, text, text, raw=False).ids for text in ("Hi", prompt))
    assert spelled.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)
    assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("Hi", prompt)
    assert tokenizer.eos_token_id in encode_prompt(tokenizer, prompt, None, raw=True).ids


def test_a_seed_makes_sampling_repeatable(command, path):
    answers = [command("generate", path, "Hi", "-n", 9, "--temperature", 2, "--seed", seed).out for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_a_real_model_answers(command):
    path = peer("models/smollm2-135m-Q4_K_M.gguf")
    assert "Paris" in command("generate", path, "What is the capital of France?", "-n", 9).out


def test_inspect_escapes_what_could_steer_a_terminal(command, path):
    hostile = "\x1b[2J\x9b\r\u202e\udcff"
    output = command("inspect", edited(path, {hostile: [hostile]}, {hostile: torch.ones(1)})).out
    assert output.replace("\n", "").isprintable() and output.count(r"\x1b[2J\x9b\r\u202e\udcff") == 4
    assert re.search(r"blk\.0\.attn_k\.weight +Q8_0 +\[64, 64\]", output)
    assert re.search(r"llama\.block_count +2\n", output)
    assert "<think>" not in output and "<think>" in command("inspect", path, "--full").out


def test_inspect_lists_a_format_whose_tensors_are_all_empty(command, path):
    assert re.search(r"F16 +1 tensor +0 B", command("inspect", edited(path, {}, {"a": torch.ones(0).half()})).out)


def test_check_passes_a_sound_file(command, path):
    assert command("inspect", path, "--check").out.endswith("Every scale and value is finite.\n")


# Where a block keeps a floating-point scale, and the bytes that make it NaN or infinite.
BAD_SCALES = [
    (name, field, value)
    for name, format in FORMATS.items()
    for field in format.fields.keys() & {"d", "dmin", "m"}
    for value in ([0, 0x7C], [1, 0xFE])
    if name not in ("Q8_K", "NVFP4")
]
BAD_SCALES += [("Q8_K", "d", [0, 0, 0x80, 0x7F]), ("NVFP4", "d", [1, 1, 0x7F, 1]), ("MXFP4", "e", [0xFF])]
BAD_SCALES += [("IQ1_M", "scales", [0, 0, 0, 0, 0, 0xC0, 0, 0x70])]


def test_check_names_each_tensor_with_a_scale_that_is_not_finite(command, tmp_path):
    tensors = {f"sound.{name}": tg.GGUFTensor.from_blocks(random_blocks(name, 2, 256), name) for name in FORMATS}
    tensors["sound.NVFP4"].blocks.bitwise_and_(0x7E)
    tensors |= {"sound.empty": tensors["sound.Q4_0"][:0], "sound.large": torch.tensor(1e300, dtype=torch.float64)}
    for index, (name, field, value) in enumerate(BAD_SCALES):
        blocks = torch.zeros(3, FORMATS[name].block_bytes, dtype=torch.uint8)
        blocks[2, FORMATS[name].fields[field]] = torch.tensor(value)
        tensors[f"bad.{index}"] = tg.GGUFTensor.from_blocks(blocks, name)
    tensors["side.scale"] = torch.tensor([1, torch.inf], dtype=torch.bfloat16)
    tg.save_file(tensors, tmp_path / "a.gguf", {"general.architecture": "test"})

    assert "Damaged" not in command("inspect", tmp_path / "a.gguf").out
    output = command("inspect", tmp_path / "a.gguf", "--check", status=1)
    rows = [" ".join(row.split()) for row in output.out.partition("Damaged\n")[2].splitlines()]
    expected = [f"bad.{index} a non-finite scale in 1 of 3 blocks" for index in range(len(BAD_SCALES))]
    assert rows == [*expected, "side.scale non-finite values: 1 of 2"]
    assert "a.gguf: tensor 'bad.0' has a non-finite scale" in output.err
    assert {name for name, _, _ in BAD_SCALES} == FORMATS.keys()


@pytest.mark.parametrize("options", [[], ["--traceback"]])
def test_a_templates_error_is_escaped(command, path, options):
    hostile = edited(path, {"tokenizer.chat_template": "{{ raise_exception('\x1b[2J') }}"})
    error = command(*options, "generate", hostile, "Hi", status=1).err
    assert r"\x1b[2J" in error and "\x1b" not in error and ("Traceback" in error) == bool(options)


def perplexity(command, *arguments):
    found = re.fullmatch(r"perplexity: (\S+) \+/- (\S+) over (\S+) tokens\n", command("perplexity", *arguments).out)
    return [float(figure.replace(",", "")) for figure in found.groups()]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(("".join(TEXTS).replace("\r", "") + "<|im_end|>").encode() * 3)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("adds_bos", [False, True])
def test_perplexity_is_that_of_the_original_model(command, path, text, adds_bos):
    tokenizer = byte_level_tokenizer()
    ids = [tokenizer.bos_token_id] * adds_bos + tokenizer.encode(text.read_text("utf-8"), split_special_tokens=True)
    chunks = torch.tensor(ids[: len(ids) // 32 * 32]).view(-1, 32)
    chunks[:, 0] = tokenizer.bos_token_id if adds_bos else chunks[:, 0]
    loss = tiny_model()(chunks, labels=chunks.where(torch.arange(32) > 16, -100)).loss
    arguments = [edited(path, {"tokenizer.ggml.add_bos_token": adds_bos}), text, "-c", 32, "--precision", "exact"]
    value, _, tokens = result = perplexity(command, *arguments)
    assert value == pytest.approx(float(loss.exp()), rel=1e-4) and tokens == 15 * len(chunks)
    assert perplexity(command, *arguments, "--chunks", 2)[2] == 30

    text.write_text(text.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert perplexity(command, *arguments) == result


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.slow
def test_perplexity_agrees_with_llama_cpp(command, tmp_path, adds_bos):
    (tmp_path / "a.gguf").symlink_to(peer("models/smollm2-135m-Q4_K_M.gguf"))
    model = edited(tmp_path / "a.gguf", {"tokenizer.ggml.add_bos_token": True}) if adds_bos else tmp_path / "a.gguf"
    text, options = peer("llama_cpp_python-*/vendor/llama.cpp/CONTRIBUTING.md"), ["-c", 128, "--chunks", 8]
    table = run_llama_cpp("llama-perplexity", "-m", model, "-f", text, "--no-escape", "-t", 1, *options).decode()
    expected = float(re.findall(r"\[8\]([\d.]+)", table)[0])
    assert perplexity(command, model, text, *options)[0] == pytest.approx(expected, rel=0.01)


def test_perplexity_names_what_it_cannot_measure(command, path, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    tg.save_model(family_model("t5"), tmp_path / "t5.gguf", byte_level_tokenizer())
    failures = {
        "the text has 0 tokens": [path, tmp_path / "empty.txt"],
        "does not fit the model's context": [path, text, "-c", 2048],
        "needs a causal model": [tmp_path / "t5.gguf", text],
        "holds NaN": [edited(path, {}, {"output_norm.weight": torch.full([64], torch.nan)}), text, "-c", 32],
    }
    for cause, arguments in failures.items():
        assert cause in command("perplexity", *arguments, status=1).err


def test_info(command):
    output = command("info").out
    assert torch.__version__.split("+")[0] in output and describe_backend("cpu") in output


def test_info_checks_every_kernel_and_names_a_wrong_one(command, monkeypatch, capsys):
    count = len(checking.names_for(torch.device("cpu")))
    assert count >= 35 and f"{count} of {count} formats and fused operators are right" in command("info", "--check").out
    monkeypatch.setitem(native_layers.ACTIVATIONS, "silu", native_layers.ACTIVATIONS["gelu_tanh"])
    monkeypatch.setattr(low_rank, "run", lambda name, out, *inputs: out.zero_())
    monkeypatch.setattr(checking, "names_for", lambda device: ("Q4_0", "gated activation", "LoRA"))
    assert main(["info", "--check"]) == 1
    assert re.findall(r"(\w[\w ]*): it differs", capsys.readouterr().out) == ["gated activation", "LoRA"]


def test_bench_takes_turns_with_llama_bench(command, path, tmp_path):
    runs = [{"repack": 1, "flash_attn": flash, "samples_ts": [rate]} for flash, rate in ((True, 40.0), (False, 50.0))]
    (program := tmp_path / "llama-bench").write_text(f"#!/bin/sh\necho '{json.dumps(runs)}'\n")
    program.chmod(0o755)
    sizes = "--prompt", "8", "--tokens", "4", "--runs", "1"
    result = json.loads(command("bench", path, *sizes, "--llama-bench", program, "--json").out)
    for row in (result["prompt"], result["decoding"]):
        assert row["llama_cpp"] == 50 and row["ratio"] == pytest.approx(row["rate"] / 50)
    assert 0 < result["share_of_bandwidth"] < 1 and result["peak_bytes"] > path.stat().st_size
    assert "| Decoding, 4 tokens |" in command("bench", path, *sizes).out


def test_errors_take_one_line(command, path, tmp_path):
    (tmp_path / "bad.gguf").write_text("<html>")
    failures = {
        "no such file": ["inspect", tmp_path / "absent\x1b.gguf"],
        "HTML page": ["generate", tmp_path / "bad.gguf", "Hi"],
        "prompt is empty": ["generate", path, "", "--raw"],
        "context holds only": ["generate", edited(path, {"llama.context_length": 4}), "Hello"],
        "there is no folder": ["convert", path.parent, tmp_path / "absent/a.gguf"],
        "an HTML page": ["convert", tmp_path / "bad.gguf", tmp_path / "a.gguf"],
    }
    for cause, arguments in failures.items():
        output = command(*arguments, status=1)
        message = output.err.splitlines()[-1]
        assert message.startswith("torch-gguf: error: ") and cause in message and message.isprintable()


@pytest.mark.slow
def test_the_quickstart_runs_a_given_file(path):
    script = Path(__file__).parents[2] / "examples/quickstart.py"
    output = subprocess.check_output([sys.executable, script, path, "Hello"]).decode(errors="replace")
    assert output.startswith("LlamaForCausalLM") and output.partition("> Hello\n")[2].strip()


def piped(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1"))


@pytest.mark.parametrize("data", ["\ufeffcafé\nx", "café\r\nx"])
def test_standard_input_is_utf_8_however_it_was_saved(command, path, monkeypatch, data):
    piped(monkeypatch, data.encode())
    actual, expected = (command("generate", path, prompt, "--raw", "-n", 4) for prompt in ("-", "café\nx"))
    assert actual.out == expected.out and actual.err.split(",")[0] == expected.err.split(",")[0]


def test_bad_text_and_missing_files_are_named(command, path, monkeypatch, tmp_path):
    piped(monkeypatch, "café".encode("utf-16"))
    assert "standard input is not UTF-8" in command("generate", path, "-", status=1).err
    missing, out = tmp_path / "missing", tmp_path / "out.gguf"
    for arguments in [("perplexity", path, missing), ("inspect", missing), ("convert", missing, out)]:
        assert re.search(f"(?i){missing}: no such file|no such file.*{missing}", command(*arguments, status=1).err)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 'ab ' * 1000000 }}", "3,000,000 characters, far more than the model's context of 1,024"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "stopped after 1 s"),
        ("{% set n = namespace(a='a') %}{% for _ in range(40) %}{% set n.a = n.a ~ n.a %}{% endfor %}", "stopped at"),
        ("{{ raise_exception('no system') }}", "failed: no system"),
    ],
)
def test_a_template_runs_within_limits(command, path, monkeypatch, template, message):
    monkeypatch.setattr(template_process, "TEMPLATE_SECONDS", 1 if "after" in message else 60)
    monkeypatch.setattr(template_process, "TEMPLATE_BYTES", 1 << 27)
    assert message in command("generate", edited(path, {"tokenizer.chat_template": template}), "Hi", status=1).err
