"""Finding a model in a folder or on the Hub. The Hub is a cache on disk or a server of the test's own."""

import functools

import huggingface_hub
import pytest
import torch
from helpers.hub import commit_of, mock_hub
from helpers.models import byte_level_tokenizer, random_ids, run_llama_cpp, tiny_file

import torch_gguf as tg
from torch_gguf.file import writer
from torch_gguf.sources.finding import find_file

NAMES = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m.Q6_K.GGUF",
    "m.Q6_K_L.gguf",
    "m-F16.gguf",
    "m-BF16.gguf",
    "mmproj-m-F16.gguf",
    "m-F16.mmproj.gguf",
    "imatrix_m.gguf",
    "m.imatrix.gguf",
    "mtp-m-Q4_K_M.gguf",
    "eagle3-m-F16.gguf",
    "MTP/m-Q8_0-MTP.gguf",
    "m-draft-Q4_K_M.gguf",
    "m-IQ2_M-imatrix.gguf",
    "._m-F16.gguf",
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
        ("IQ2_M", "m-IQ2_M-imatrix.gguf"),
        ("m-q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_one_model(find, snapshot, tag, name):
    assert find(f":{tag}") == snapshot / name


def test_a_file_name_or_a_subfolder_picks_one_model(find, snapshot):
    assert find(gguf_file="m-F16.gguf") == snapshot / "m-F16.gguf"
    assert find(subfolder="Q8_0") == snapshot / "Q8_0/m-Q8_0-00001-of-00002.gguf"


def test_names_match_in_any_letter_case(find, snapshot):
    assert find(gguf_file="M.q6_k.gguf") == snapshot / "m.Q6_K.GGUF"
    assert find(subfolder="q8_0") == snapshot / NAMES[-2]
    assert find(gguf_file="M-q8_0-00001-OF-00002.GGUF", subfolder="q8_0") == snapshot / NAMES[-2]


def test_a_file_name_needs_no_folder_unless_it_is_in_several(find, snapshot):
    assert find(gguf_file="m-Q8_0-MTP.gguf") == snapshot / "MTP/m-Q8_0-MTP.gguf"
    (snapshot / "Q8_0/m-Q8_0-MTP.gguf").touch()
    with pytest.raises(ValueError, match=r"any of these.*MTP/m-Q8_0-MTP\.gguf, Q8_0/"):
        find(gguf_file="m-Q8_0-MTP.gguf")


def test_a_deep_subfolder(find, snapshot):
    (snapshot / "a/b/c").mkdir(parents=True)
    (snapshot / "a/b/c/m.gguf").touch()
    assert find(subfolder="a/b") == snapshot / "a/b/c/m.gguf"


@pytest.mark.parametrize("model", ["m-F16.gguf", "m-MTP-F16.gguf", "m-F16-imatrix.gguf", "Drafter.GGUF"])
def test_companions_do_not_hide_the_only_model(tmp_path, model):
    for name in ["mmproj-F16.gguf", "MMPROJ.GGUF", "imatrix.gguf", "m.imatrix.gguf", "mtp-m.gguf", "dflash-m.gguf"]:
        (tmp_path / name).touch()
    with pytest.raises(FileNotFoundError, match="holds no GGUF model"):
        find_file(tmp_path)
    (tmp_path / model).touch()
    assert find_file(tmp_path) == tmp_path / model


def test_an_ambiguous_or_unknown_name_lists_the_choices(find, snapshot):
    with pytest.raises(ValueError, match=r"holds 8 models.*m-BF16\.gguf.*m\.Q6_K_L\.gguf"):
        find_file(snapshot)
    with pytest.raises(FileNotFoundError, match=r"matches 'Q4'.*m-Q4_K_M\.gguf"):
        find(":Q4")
    with pytest.raises(FileNotFoundError, match=r"no 'other\.gguf'.*m-Q4_K_M\.gguf"):
        find(gguf_file="other.gguf")


@pytest.mark.parametrize("source", ["model.gguf", "Model.GGUF", "models/model.gguf", "./model", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_repository(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        find_file(source)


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


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("whole"), tokenizer=byte_level_tokenizer())


@pytest.fixture
def shards(whole, tmp_path, monkeypatch):
    """Three, of which the first holds all the metadata and no tensors."""
    tensors, metadata = list(tg.load_file(whole).items()), tg.GGUFFile(whole).metadata
    paths = [tmp_path / "split" / f"m-Q8_0-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    paths[0].parent.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "SPLIT_KEYS", ())  # the writer would drop them
        for index, part in enumerate([[], tensors[:5], tensors[5:]]):
            keys = {"split.no": index, "split.count": 3, "split.tensors.count": len(tensors)}
            tg.save_file(
                dict(part), paths[index], keys | (metadata if index == 0 else {"general.architecture": "llama"})
            )
    return paths


def check_loads_as(whole, source, **options):
    ids = random_ids(1, 5)
    assert torch.equal(tg.from_pretrained(source, **options)(ids).logits, tg.from_pretrained(whole)(ids).logits)
    assert tg.load_tokenizer(source, **options).encode("Hello") == tg.load_tokenizer(whole).encode("Hello")


def test_any_shard_or_its_folder_loads_the_whole_model(whole, shards):
    for source in [*shards, shards[0].parent]:
        check_loads_as(whole, source)


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_llama_cpps_shards(whole, tmp_path, flags):
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 8, *flags, whole, tmp_path / "m")
    paths = sorted(tmp_path.iterdir())
    assert len(paths) == 3 + len(flags)
    for source in [paths[0], paths[-1], tmp_path]:
        check_loads_as(whole, source)


def test_an_ollama_blob_loads_by_its_path_or_its_folder(whole, tmp_path):
    blob = tmp_path / f"sha256-{'a' * 64}"
    blob.write_bytes(whole.read_bytes())
    (tmp_path / f"sha256-{'b' * 64}").write_text("{{ .Prompt }}")
    (tmp_path / f"sha256-{'c' * 64}-partial").write_bytes(b"GGUF")
    for source in [blob, tmp_path]:
        check_loads_as(whole, source)
    assert find_file(tmp_path, blob.name) == blob
    old_style = blob.rename(tmp_path / blob.name.replace("-", ":"))
    assert find_file(str(old_style)) == old_style


@pytest.fixture
def hub(shards, tmp_path, monkeypatch):
    """The revision `v1` holds the split model in a subfolder, among other files."""
    others = {name: name.encode() for name in ["README.md", "m-F16.gguf", "mmproj-Q8_0.gguf"]}
    split = {f"Q8_0/{path.name}": path.read_bytes() for path in shards}
    with mock_hub({"main": others, "v1": others | split}, tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("org/repo:q8_0", {}),
        ("org/repo.gguf:Q8_0", {}),
        ("org/repo", {"subfolder": "Q8_0"}),
        ("org/repo", {"gguf_file": "Q8_0/m-Q8_0-00003-of-00003.gguf"}),
        ("org/repo", {"gguf_file": "M-Q8_0-00002-of-00003.GGUF"}),
    ],
)
def test_only_the_chosen_shards_are_downloaded_and_then_load_offline(whole, shards, hub, monkeypatch, source, options):
    check_loads_as(whole, source, revision="v1", **options)
    assert hub.downloads == [f"Q8_0/{path.name}" for path in shards]
    hub.revisions.clear()
    check_loads_as(whole, source, revision="v1", local_files_only=True, **options)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    check_loads_as(whole, source, revision=commit_of("v1"), **options)


def test_each_revision_has_its_own_files(hub):
    assert find_file("org/repo").read_bytes() == b"m-F16.gguf"
    with pytest.raises(FileNotFoundError, match="matches 'Q8_0'"):
        find_file("org/repo:Q8_0")
    with pytest.raises(FileNotFoundError, match="offline cache lacks its revision 'v1'"):
        find_file("org/repo:F16", revision="v1", local_files_only=True)
    with pytest.raises(OSError, match=r"(?s)cannot list it.*Revision Not Found"):
        find_file("org/repo:F16", revision="v2")


def test_a_missing_shard_is_named(hub, shards):
    del hub.revisions["v1"][f"Q8_0/{shards[2].name}"]
    for offline in (False, True):
        with pytest.raises(FileNotFoundError, match=f"cannot get Q8_0/{shards[2].name}"):
            find_file("org/repo:Q8_0", revision="v1", local_files_only=offline)


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("", ["x-Q4_K_M.gguf", "x-Q8_0.gguf", "x-F16.gguf"]),
        (":latest", ["x-Q8_0.gguf", "x-IQ4_XS.gguf", "mmproj-Q4_K_M.gguf"]),
        ("", ["a-Q2_K.gguf", "a-Q6_K.gguf"]),
        (":Q4_K_M", ["x-q4_k_m.gguf", "x-q4_k_m-00001-of-00002.gguf", "x-q4_k_m-00002-of-00002.gguf"]),
        (":Q4_K_M", ["x-Q4_K_M.gguf", "x-UD-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["x-UD-Q4_K_M.gguf", "x-Q4_K_M.gguf"]),
    ],
)
def test_the_hub_gives_the_first_of_these(hub, tag, names):
    hub.revisions["main"] = {name: name.encode() for name in names}
    assert find_file(f"org/repo{tag}").name == names[0] and hub.downloads == names[:1]


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf.co/org/repo:F16", "main"),
        ("https://huggingface.co/org/repo", "main"),
        ("huggingface.co/org/repo/blob/v1/m-F16.gguf", "v1"),
        ("https://huggingface.co/org/repo/resolve/v1/m-F16.gguf?download=true", "v1"),
        ("https://huggingface.co/org/repo?show_file_info=m-F16.gguf", "main"),
        ("https://huggingface.co/org/repo/tree/main/", "main"),
        ("hf://org/repo@v1/m-F16.gguf", "v1"),
        ("org/repo/m-F16.gguf", "main"),
    ],
)
def test_what_people_paste(hub, source, revision):
    assert find_file(source).parts[-2:] == (commit_of(revision), "m-F16.gguf")


def test_one_shards_header_is_enough_for_the_tokenizer_or_a_refusal(hub, shards):
    first = f"Q8_0/{shards[0].name}"
    hub.revisions["v1"][first] = hub.revisions["v1"][first].replace(b"llama", b"vicun")
    assert tg.load_tokenizer("https://hf.co/org/repo/tree/v1/Q8_0").encode("a")
    with pytest.raises(tg.GGUFError, match="'vicun' is not supported"):
        tg.from_pretrained("org/repo:Q8_0", revision="v1")
    assert not hub.downloads and {name for name, _ in hub.ranges} == {first}


def test_a_mistyped_path_that_could_be_on_the_hub_is_named_as_both(hub):
    with pytest.raises(FileNotFoundError, match=r"no such file or folder: org/repo/x\.gguf\. Nor is it on the Hub"):
        find_file("org/repo/x.gguf")
