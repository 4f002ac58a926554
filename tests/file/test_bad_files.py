"""A file is a download from a stranger: damage is named, and metadata stays data."""

import os
import struct
import sys
import tracemalloc

import jinja2
import pytest
import torch
from helpers.models import byte_level_tokenizer, edited, tiny_file
from helpers.raw_files import DAMAGED, key, raw, string, write_shards

import torch_gguf as tg
from torch_gguf.file import header

ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_reported_with_the_file_and_the_cause(tmp_path, monkeypatch, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.gguf").write_bytes(DAMAGED[cause])
    for read in (tg.GGUFFile, tg.load_file, tg.from_pretrained, tg.load_tokenizer):
        with pytest.raises(tg.GGUFError, match=f"^bad.gguf: .*{cause}"):
            read("bad.gguf")


def test_a_count_is_not_allocated_before_its_elements_are_seen(tmp_path):
    (tmp_path / "bad.gguf").write_bytes(DAMAGED["truncated: the header"])
    tracemalloc.start()
    try:
        with pytest.raises(tg.GGUFError):
            tg.GGUFFile(tmp_path / "bad.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**17
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [(8, string(bytes(99))), (9, struct.pack("<IQ", 8, 9) + string(b"abc") * 9)])
def test_a_header_cannot_swallow_a_large_file(tmp_path, monkeypatch, value):
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 100)
    (tmp_path / "bad.gguf").write_bytes(raw([key(b"a", *value)], data=bytes(1000)))
    with pytest.raises(tg.GGUFError, match="longer than the limit of 100 bytes"):
        tg.GGUFFile(tmp_path / "bad.gguf")


@pytest.mark.skipif(sys.platform == "win32", reason="makes a named pipe")
def test_a_pipe_is_refused_without_waiting_for_its_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(tg.GGUFError, match=r"pipe\.gguf: .*not a file"):
        tg.from_pretrained(tmp_path / "pipe.gguf")


def test_missing_foreign_and_renamed_shards(tmp_path):
    first, second, third = write_shards(tmp_path)
    whole = second.read_bytes()
    second.unlink()
    with pytest.raises(tg.GGUFError, match=f"{second.name} is missing"):
        tg.GGUFFile(first)
    # The counts of the second one fit.
    named = whole.replace(struct.pack("<QQ", 2, 3), struct.pack("<QQ", 2, 4), 1)
    named = named[:24] + key(b"general.architecture", 8, string(b"another!" * 3)) + named[24:]
    for foreign in (write_shards(tmp_path / "other", tensors=4)[1].read_bytes(), named):
        second.write_bytes(foreign)
        with pytest.raises(tg.GGUFError, match="not shard 2 of the model"):
            tg.GGUFFile(first)
    with pytest.raises(tg.GGUFError, match="one of 3 shards"):
        tg.GGUFFile(third.rename(tmp_path / "renamed.gguf"))


def test_no_model_is_built_for_layers_that_the_file_lacks(path):
    with pytest.raises(tg.GGUFError, match=r"tensors of blk\.2 are missing"):
        tg.from_pretrained(edited(path, {"llama.block_count": 9}, {"blk.8.attn_norm.weight": torch.ones(64)}))


def test_metadata_picks_no_code_to_import(path, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("class Model: pass")
    monkeypatch.syspath_prepend(tmp_path)
    names = ["auto_map", "architectures", "model_type", "tokenizer_class", "_attn_implementation", "quant_method"]
    hints = {prefix + name: "payload.Model" for prefix in ("", "general.", "llama.", "tokenizer.") for name in names}
    with pytest.warns(UserWarning, match="ignoring the key"):
        model, tokenizer = (load(edited(path, hints)) for load in (tg.from_pretrained, tg.load_tokenizer))
    assert "payload" not in f"{model.config.to_dict()} {model.config._attn_implementation} {tokenizer.init_kwargs}"
    for name in ("general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.pre"):
        with pytest.raises(tg.GGUFError, match="'payload' is not supported"):
            (tg.load_tokenizer if "tokenizer" in name else tg.from_pretrained)(edited(path, {name: "payload"}))
    assert "payload" not in sys.modules


@pytest.mark.parametrize(
    "template", ["{{ cycler.__init__.__globals__.os.getpid() }}", "{{ ''.__class__.__mro__[1].__subclasses__() }}"]
)
def test_a_chat_template_renders_in_the_sandbox(path, template):
    assert jinja2.Template(template).render()  # outside it
    tokenizer = tg.load_tokenizer(edited(path, {"tokenizer.chat_template": template}))
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])


def test_a_templates_name_cannot_lead_out_of_the_folder_that_it_is_saved_in(path, tmp_path):
    tokenizer = tg.load_tokenizer(edited(path, {"tokenizer.chat_template.../../outside": "text"}))
    with pytest.raises(ValueError, match="template name"):
        tokenizer.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("outside*"))


def test_errors_and_warnings_hold_no_control_characters(path, recwarn):
    changes = [{name: ESCAPE} for name in tg.GGUFFile(path).metadata] + [{f"llama.{ESCAPE}": ESCAPE}]
    messages = []
    for metadata, tensors in [*((change, {}) for change in changes), ({}, {ESCAPE: torch.ones(1)})]:
        file = edited(path, metadata, tensors, name=f"{ESCAPE[-1]}.gguf")
        for load in (tg.from_pretrained, tg.load_tokenizer):
            try:
                load(file)
            except tg.GGUFError as error:
                messages.append(str(error))
    assert len(messages) > 10 and recwarn.list
    assert all(text.isprintable() for text in messages + [str(warning.message) for warning in recwarn])
