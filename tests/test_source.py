"""Finding a model in a folder or on the Hub. The Hub is a cache on disk, and no test reaches the network."""

import functools

import huggingface_hub
import pytest

from torch_gguf.hf.source import find_file

NAMES = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m.Q6_K.GGUF",
    "m.Q6_K_L.gguf",
    "m-F16.gguf",
    "m-BF16.gguf",
    "mmproj-m-F16.gguf",
    "m-q5_0-imat.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.fixture
def snapshot(tmp_path):
    repository, commit = tmp_path / "models--org--repo", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for name in NAMES:
        path = repository / "snapshots" / commit / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return repository / "snapshots" / commit


@pytest.fixture(params=["folder", "cache"])
def find(request, snapshot, tmp_path):
    place = str(snapshot) if request.param == "folder" else "org/repo"
    return lambda tag="", **options: find_file(place + tag, cache_dir=tmp_path, local_files_only=True, **options)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q6_k", "m.Q6_K.GGUF"),
        ("F16", "m-F16.gguf"),
        ("Q5_0", "m-q5_0-imat.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_picks_one_model(find, snapshot, tag, name):
    assert find(f":{tag}") == snapshot / name


def test_a_file_name_or_a_subfolder_picks_one_model(find, snapshot):
    assert find(gguf_file="m-F16.gguf") == snapshot / "m-F16.gguf"
    assert find(subfolder="Q8_0") == snapshot / "Q8_0/m-Q8_0-00001-of-00002.gguf"


def test_an_ambiguous_or_unknown_name_lists_the_choices(find):
    with pytest.raises(ValueError, match=r"holds 8 models.*m-BF16\.gguf.*m\.Q6_K_L\.gguf"):
        find()
    with pytest.raises(FileNotFoundError, match=r"matches 'Q4'.*m-Q4_K_M\.gguf"):
        find(":Q4")


@pytest.mark.parametrize("source", ["model.gguf", "models/model.gguf", "./model", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_repository(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        find_file(source)


def test_only_the_chosen_models_shards_are_downloaded(monkeypatch):
    downloads = []

    def download(repository, name, **options):
        downloads.append((repository, name, options))
        return name

    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository, **options: NAMES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    find_file("org/repo:Q8_0", revision="v1")
    assert downloads == [("org/repo", name, {"revision": "v1"}) for name in NAMES[-2:]]


def test_the_cache_serves_when_the_hub_is_unreachable(snapshot, tmp_path, monkeypatch):
    def unreachable(repository, **options):
        raise ConnectionError("no route")

    offline_download = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline_download)
    assert find_file("org/repo:F16", cache_dir=tmp_path) == snapshot / "m-F16.gguf"
    with pytest.raises(OSError, match=r"org/other .*no route"):
        find_file("org/other:F16", cache_dir=tmp_path)
