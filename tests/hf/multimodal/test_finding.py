"""Finding the projector of a model: in a folder, in a repository's cache, and in Ollama's blobs."""

import re
import shutil

import pytest
import torch
from helpers.models import edited, exact
from helpers.multimodal import inputs_for, logits, original
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.hf.loading.pipeline import open_projector
from torch_gguf.hf.loading.request import LoadRequest

pytestmark = pytest.mark.filterwarnings("error:.*(packed form|ignoring the key|without a projector)")


def found(source, mmproj, hub):
    return open_projector(LoadRequest(source, hub=hub, mmproj=mmproj))[0].path


@pytest.fixture
def lay(files, tmp_path):
    """Copies a family's files to these names, in a folder that is also the cache of `org/repo`."""
    folder = tmp_path / "models--org--repo/snapshots" / ("0" * 40)
    (refs := folder.parents[1] / "refs").mkdir(parents=True)
    (refs / "main").write_text(folder.name)

    def lay(*names, family="idefics3"):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(files(family).with_name("mmproj-" * ("mmproj" in name.lower()) + "model.gguf"), folder / name)
        return folder

    return lay


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("names", "tag", "mmproj", "expected"),
    [
        ("m-Q4_0.gguf mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf ._mmproj-F16.gguf", "", True, "mmproj-F16.gguf"),
        ("m-Q4_0.gguf m-Q8_0.gguf mmproj-m-f16.gguf mmproj-m-Q8_0.gguf", ":Q8_0", True, "mmproj-m-Q8_0.gguf"),
        ("m-Q4_0.gguf m-Q8_0.gguf mmproj-m-f16.gguf mmproj-m-Q8_0.gguf", ":Q4_0", True, "mmproj-m-f16.gguf"),
        ("a-2B.Q4_0.gguf a-2B.mmproj-f16.gguf a-4B.mmproj-f16.gguf", "", True, "a-2B.mmproj-f16.gguf"),
        ("a-Q4_0.gguf mmproj-a-tuned-f16.gguf MMPROJ-A-F32.GGUF", "", True, "MMPROJ-A-F32.GGUF"),
        ("Q8_0/m-Q8_0.gguf mmproj-model-f16.gguf", ":Q8_0", True, "mmproj-model-f16.gguf"),
        ("m-Q4_0.gguf mmproj-F16.gguf mmproj-F32.gguf", "", "mmproj-F32.gguf", "mmproj-F32.gguf"),
    ],
)
def test_the_likeliest_projector(lay, tmp_path, on_hub, names, tag, mmproj, expected):
    folder, hub = lay(*names.split()), {"cache_dir": tmp_path, "local_files_only": True}
    assert found(f"{'org/repo' if on_hub else folder}{tag}", mmproj, hub) == folder / expected


def test_a_link_names_the_model_or_the_projector(lay, tmp_path):
    folder, hub = lay("m.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"), {"cache_dir": tmp_path, "local_files_only": True}
    link = "https://huggingface.co/org/repo/blob/main/"
    assert found(link + "m.gguf", True, hub).name == "mmproj-F16.gguf"
    assert found(folder / "m.gguf", link + "mmproj-F32.gguf", hub).name == "mmproj-F32.gguf"


def test_in_a_folder_of_several_models_only_a_projector_that_fits_counts(lay):
    lay("mmproj-F16.gguf", family="gemma3")
    folder = lay("m.gguf")
    with pytest.raises(tg.GGUFError, match=r"mmproj-F16\.gguf: this projector is of another model"):
        tg.from_pretrained(folder / "m.gguf", mmproj=True)
    lay("mmproj-x-Q8_0.gguf")
    assert found(folder / "m.gguf", True, {}).name == "mmproj-x-Q8_0.gguf"
    lay("mmproj-y-Q8_0.gguf")
    with pytest.raises(ValueError, match=r"Name one: mmproj-x-Q8_0\.gguf, mmproj-y"):
        tg.from_pretrained(folder / "m.gguf", mmproj=True)
    edited(folder / "mmproj-y-Q8_0.gguf", {"general.name": "another"}, name="mmproj-y-Q8_0.gguf")
    assert found(folder / "m.gguf", True, {}).name == "mmproj-x-Q8_0.gguf"


def test_what_is_no_projector_is_named(lay):
    path = lay("m.gguf") / "m.gguf"
    with pytest.raises(FileNotFoundError, match=r"holds no projector for m\.gguf"):
        tg.from_pretrained(path, mmproj=True)
    with pytest.raises(FileNotFoundError, match=r"no such file or folder: mmproj\.gguf"):
        tg.from_pretrained(path, mmproj="mmproj.gguf")
    with pytest.raises(FileNotFoundError, match="found no 'org/other'"):
        tg.from_pretrained(path, mmproj="org/other")
    with pytest.raises(tg.GGUFError, match="is no projector, and holds none"):
        tg.from_pretrained(path, mmproj=path)
    with pytest.raises(tg.GGUFError, match="not a model; load the model that it belongs to"):
        tg.from_pretrained(lay("mmproj.gguf") / "mmproj.gguf")


def test_shards_in_a_folder_below_their_projector(lay):
    folder = lay("m.gguf", "mmproj-F16.gguf")
    (folder / "Q8_0").mkdir()
    first = tg.save_model(exact(folder / "m.gguf"), folder / "Q8_0/m.gguf", max_shard_size=50_000)
    assert found(first, True, {}) == folder / "mmproj-F16.gguf"


def test_a_projector_in_a_blob_of_its_own(lay):
    folder = lay("sha256-1", "mmproj", "sha256-3")
    (folder / "mmproj").rename(folder / "sha256-2")
    (folder / "sha256-4").write_text("{{ .Prompt }}")
    assert found(folder / "sha256-1", True, {}).name == "sha256-2"


# How Ollama's converters name a checkpoint's towers, and what they record.
IN_LAYERS = {r"self_attn\.(\w)_proj": r"attn_\1", r"mlp\.(gate|up|down)_proj": r"ffn_\1"}
QWEN = {"visual": "v", "blocks": "blk", r"attn\.proj": "attn_out", r"patch_embed\.proj": "patch_embed"}
QWEN_KEYS = {"vision.block_count": 4, "vision.embedding_length": 32, "vision.temporal_patch_size": 2}
BLOBS = {
    "gemma3": (
        "gemma3",
        {r"vision_tower\.(vision_model\.)?(embeddings\.)?": "v.", r"encoder\.layers": "blk", **IN_LAYERS}
        | {
            r"self_attn\.out_proj": "attn_output",
            "projection_weight": "projection.weight",
            "multi_modal_projector": "mm",
        },
        {"vision.image_size": 32, "vision.attention.layer_norm_epsilon": 0.01, "mm.tokens_per_image": 16},
    ),
    "mistral3": (
        "mistral3",
        {"vision_tower": "v", r"transformer\.layers": "blk", "ln_pre": "encoder_norm", "attention_norm": "attn_norm"}
        | {r"attention\.o_proj": "attn_output", r"attention\.(\w)_proj": r"attn_\1", "multi_modal_projector": "mm"}
        | {r"feed_forward\.(\w+)_proj": r"ffn_\1"},
        {"vision.block_count": 3, "vision.image_size": 64, "spatial_merge_size": 2, "vision.rope.freq_base": 1e4},
    ),
    "qwen2_5_vl": (
        "qwen25vl",
        QWEN | IN_LAYERS | {r"norm(\d)": r"ln\1"},
        QWEN_KEYS | {"vision.patch_size": 14, "vision.fullatt_block_indexes": [1, 3], "vision.window_size": 112},
    ),
    "qwen3_vl": (
        "qwen3vl",
        QWEN | {"merger_list": "merger"},
        QWEN_KEYS | {"vision.patch_size": 16, "vision.deepstack_visual_indexes": [1, 3]},
    ),
}


def ollamas_tensors(family):
    tensors = {}
    for name, weight in original(family).model.state_dict().items():
        if name.startswith("language_model."):
            continue
        for pattern, new in BLOBS[family][1].items():
            name = re.sub(pattern, new, name)
        if ".attn.qkv." in name:
            tensors |= {
                name.replace("attn.qkv", f"attn_{x}"): rows for x, rows in zip("qkv", weight.chunk(3), strict=True)
            }
        elif weight.dim() == 5 and family == "qwen2_5_vl":
            tensors |= {f"v.patch_embd_{i}.weight": frame.contiguous() for i, frame in enumerate(weight.unbind(2))}
        else:
            tensors[name] = weight.flatten(0, 1) if weight.dim() == 5 else weight + name.endswith("emb_norm.weight")
    is_packed = re.compile(r"attn_(v|out\w*)\.weight").search  # and so not in the format of Q and K
    return {name: tg.quantize(each, "Q8_0") if is_packed(name) else each for name, each in tensors.items()}


def check_blob(files, family, blob):
    inputs, expected = inputs_for(family, files(family)), original(family)
    assert relative_error(logits(exact(blob, mmproj=True), inputs), logits(expected, inputs)) < 1e-4
    assert main(["convert", str(blob), str(out := blob.with_name("out.gguf"))]) == 0
    assert tg.GGUFFile(out.with_name("mmproj-out.gguf")).tensors.keys() >= {"v.patch_embd.weight", "v.blk.0.ln1.weight"}
    assert relative_error(logits(exact(out, mmproj=True), inputs), logits(expected, inputs)) < 1e-4


@pytest.mark.parametrize("family", BLOBS)
def test_towers_inside_a_blob(files, family, tmp_path):
    name, _, own = BLOBS[family]
    metadata = tg.GGUFFile(files(family)).metadata
    old = metadata["general.architecture"]
    keys = {re.sub(rf"^{old}\.", f"{name}.", key): value for key, value in metadata.items()}
    tower = {"vision.block_count": 2, "vision.embedding_length": 64, "vision.patch_size": 4, "vision.num_channels": 3}
    keys |= {f"{name}.{key}": value for key, value in (tower | {"vision.attention.head_count": 2} | own).items()}
    if name == "qwen3vl":  # Ollama's engine knows these.
        del keys["qwen3vl.rope.dimension_sections"], keys["qwen3vl.n_deepstack_layers"]
    tensors = tg.load_file(files(family)) | ollamas_tensors(family)
    tg.save_file(tensors, tmp_path / "sha256-0", keys | {"general.architecture": name})
    check_blob(files, family, tmp_path / "sha256-0")


def test_gemma_4s_towers_inside_a_blob(files, tmp_path):
    """Ollama has llama.cpp's names for these, except in the tower for sound."""
    names = {r"^a\.pre_encode\.out": "mm.a.fc", r"^a\.input_projection": "a.pre_encode.out"}
    in_layers = {"ln2": "layer_pre_norm", "attn_post_norm": "ln2", "attn_pre_norm": "ln1", "attn_k_rel": "linear_pos"}
    names |= {rf"^(a\.blk\.\d)\.{old}": rf"\1.{new}" for old, new in in_layers.items()}
    tensors = tg.load_file(projector := files("gemma4").with_name("mmproj-model.gguf")) | {
        "v.clamp_data": torch.ones(60)
    }
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): each for name, each in tensors.items()}
    keys = {
        key.replace("clip.", "gemma4."): value
        for key, value in tg.GGUFFile(projector).metadata.items()
        if re.search(r"block_count|_length|head_count$|patch_size", key)
    }
    check_blob(files, "gemma4", edited(shutil.copy(files("gemma4"), tmp_path / "sha256-0"), keys, tensors, "sha256-0"))
