"""What a header alone tells: refusals before the download, and `inspect` on any source."""

import re
import shutil

import pytest
import torch
from helpers.families import FAMILIES, family_file
from helpers.hub import mock_hub
from helpers.models import byte_level_tokenizer, edited, random_ids, tiny_file
from helpers.released import LLAMA3
from helpers.rotated import rotated_file
from huggingface_hub.errors import GatedRepoError

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.file.shard import Shard
from torch_gguf.hf.loading.memory import cache_bytes, weight_bytes
from torch_gguf.hf.loading.pipeline import load_config
from torch_gguf.hf.loading.previewing import open_header, preview
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.sources.finding import find_header

NAME = "m-Q8_0.gguf"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its header takes several requests, its RoPE is in a tensor, and most of it is weights."""
    folder = tmp_path_factory.mktemp("previewing")
    small = tiny_file(folder, tokenizer=byte_level_tokenizer(), intermediate_size=8192, **LLAMA3)
    return edited(small, {"general.description": "a" * 100_000}, name="model.gguf")


@pytest.fixture
def hub(path, tmp_path, monkeypatch):
    with mock_hub({"main": {NAME: path.read_bytes()}}, tmp_path, monkeypatch) as server:
        yield server


def assert_only_headers_were_read(hub):
    assert not hub.downloads and 0 < sum(size for _, size in hub.ranges) < len(hub.revisions["main"][NAME]) / 5


def inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "vicuna"}, {}, "'vicuna' is not supported"),
        ({"general.type": "adapter"}, {}, "a LoRA adapter"),
        ({"llama.hidden_activation": "gelu"}, {}, "hidden_activation"),
        ({"prism.hadamard.version": 3}, {}, "only 1 and 2"),
        ({}, {"blk.1.attn_v.weight": None}, "are missing: 'blk.1.attn_v.weight'"),
        ({}, {"blk.0.extra.weight": torch.ones(4)}, "unused: 'blk.0.extra.weight'"),
        ({}, {"rope_freqs.weight": -torch.ones(16)}, "not positive"),
    ],
)
def test_a_model_is_refused_before_its_download(hub, path, keys, tensors, cause, capsys):
    hub.revisions["main"][NAME] = edited(path, keys, tensors).read_bytes()
    with pytest.raises(tg.GGUFError, match=f"{NAME}.*{cause}"):
        tg.from_pretrained("org/repo")
    assert re.search(f"model +cannot be loaded: .*{cause}", inspect(capsys, "org/repo"))
    assert_only_headers_were_read(hub)


@pytest.mark.parametrize("source", ["org/repo:Q8_0", f"hf.co/org/repo/blob/main/{NAME}"])
def test_an_unknown_format_or_a_cut_file_is_refused_before_its_download(hub, path, source):
    data = bytearray(whole := path.read_bytes())
    data[data.index(name := b"token_embd.weight") + len(name) + 4 + 2 * 8] = 140  # after its two dimensions
    for contents, cause in [(bytes(data), "ik_llama.cpp's own"), (whole[:-100], "truncated")]:
        hub.revisions["main"][NAME] = contents
        with pytest.raises(tg.GGUFError, match=cause):
            tg.from_pretrained(source)
    assert_only_headers_were_read(hub)


def test_a_fault_in_a_later_shard_or_a_missing_projector_shows_before_any_download(hub, path, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no projector"):
        tg.from_pretrained("org/repo", mmproj=True)
    tg.save_model(tg.from_pretrained(path), tmp_path / "m.gguf", max_shard_size=1_500_000)
    shards = hub.revisions["main"] = {each.name: each.read_bytes() for each in sorted(tmp_path.glob("m-*.gguf"))}
    shards[max(shards)] = shards[max(shards)].replace(b"ffn_down", b"ffn_dawn")
    with pytest.raises(tg.GGUFError, match="ffn_dawn"):
        tg.from_pretrained("org/repo")
    assert len(shards) > 1 and not hub.downloads


def test_the_config_needs_no_download_and_a_cached_model_no_range(hub, path):
    assert load_config("org/repo").rope_parameters == load_config(path).rope_parameters
    assert_only_headers_were_read(hub)
    tg.from_pretrained("org/repo")
    hub.ranges.clear()
    tg.from_pretrained("org/repo"), load_config("org/repo")
    assert hub.downloads == [NAME] and not hub.ranges


@pytest.mark.parametrize("status", [200, 416])
def test_a_server_without_ranges_still_serves_the_model(hub, path, status):
    hub.range_status = status
    if status == 200:
        assert find_header("org/repo").header == Shard(path).header
    else:
        with pytest.raises(OSError, match=f"cannot read the header of {NAME}"):
            find_header("org/repo")
    assert tg.from_pretrained("org/repo").config.intermediate_size == 8192


def test_a_gated_repository_takes_the_token(hub):
    hub.token = "made-up"
    with pytest.raises(GatedRepoError):
        find_header("org/repo")
    assert find_header("org/repo", token="made-up").header.tensors


def test_inspect_says_the_same_of_every_source(hub, path, tmp_path, capsys):
    def comparable(source):
        return re.sub(r"^.*?gguf|this machine.*", "", inspect(capsys, source))

    (folder := tmp_path / "folder").mkdir()
    shutil.copy(path, folder / NAME)
    assert comparable(path) == comparable(f"{folder}:Q8_0") == (printed := comparable("org/repo:Q8_0"))
    assert re.search(
        r"loads as LlamaForCausalLM\n +tokenizer +loads.*\n +weights +3\.\d MB\n +at 1,024 tokens", printed
    )
    assert_only_headers_were_read(hub)
    assert inspect(capsys, "org/repo", "--check").endswith("finite.\n") and hub.downloads == [NAME]


def previewed(path):
    return preview(open_header(Shard(path), LoadRequest(path)), LoadRequest(path))


QUICK = ("gemma3", "qwen3_next", "deepseek_v3")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.exhaustive) for n in FAMILIES]
)
def test_the_weights_take_what_was_foreseen(name, tmp_path, monkeypatch):
    path = family_file(tmp_path, name)
    with mock_hub({"main": {NAME: path.read_bytes()}}, tmp_path, monkeypatch):
        found = preview(open_header(find_header("org/repo"), request := LoadRequest("org/repo")), request)
    taken = sum(weight.nbytes for weight in tg.from_pretrained(path).parameters())
    assert weight_bytes(found) == pytest.approx(taken, rel=0.05)
    assert cache_bytes(found, 8) < taken


def test_a_rotated_and_tied_table_counts_once(tmp_path):
    path = family_file(tmp_path, "qwen3", tie_word_embeddings=True)
    rotated = rotated_file(path, embedding=True, format="Q8_0")[0]
    assert weight_bytes(previewed(rotated)) == pytest.approx(weight_bytes(previewed(path)), rel=0.05)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "phi3", "gpt2", "mamba"])
def test_the_cache_takes_what_was_foreseen(name, tmp_path):
    model = tg.from_pretrained(path := family_file(tmp_path, name), precision="exact")
    layers = getattr(model(random_ids(1, 100), use_cache=True).get("past_key_values"), "layers", ())
    values = sum(each.keys.numel() + each.values.numel() for each in layers if hasattr(each, "keys"))
    assert cache_bytes(previewed(path), 100) == pytest.approx(2 * values, rel=0.1)
