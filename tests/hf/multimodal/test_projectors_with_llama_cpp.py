"""We load the projectors that llama.cpp's converter writes, and llama.cpp runs ours."""

import random
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import pytest
import torch
import transformers
from helpers import converter
from helpers.families import require_transformers
from helpers.models import edited, exact, peer, run_llama_cpp
from helpers.multimodal import HEARING, MULTIMODAL, inputs_for, logits, original, picture, save_checkpoint
from helpers.support import relative_error
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.nn.assembled import dense

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(packed form|ignoring the key)")]


def describe(model, projector, question, *options, tokens=8):
    arguments = "-m", model, "--mmproj", projector, "-p", question, "-n", tokens, "-c", 1024, "--temp", 0, "--no-warmup"
    return run_llama_cpp("llama-mtmd-cli", *arguments, "--jinja", *options, until=rb"\S[\s\S]*\n\n$")


def values_of(path):
    tensors = tg.load_file(path).items()
    return {name: dense(tensor, None, torch.float32) for name, tensor in tensors if "img_break" not in name}


def test_their_conversions_match_the_originals_and_ours(tmp_path, subtests, files):
    require_transformers("5.27")
    folders = [save_checkpoint(tmp_path / name, name) for name in MULTIMODAL]
    subprocess.run(
        [sys.executable, converter.__file__, peer("llama_cpp_python-*/vendor/llama.cpp"), *folders], check=True
    )
    picture().save(image := tmp_path / "picture.png")
    with wave.open(str(sound := tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(random.Random(0).randbytes(32000))
    for name, folder in zip(MULTIMODAL, folders, strict=True):
        with subtests.test(name):
            assert not (failure := folder / "failure").exists(), failure.read_text()[-400:]
            model, inputs = exact(folder / "theirs.gguf", mmproj=True), inputs_for(name, folder / "theirs.gguf")
            assert relative_error(logits(model, inputs), logits(original(name), inputs)) < 1e-4

            ours, theirs = files(name).with_name("mmproj-model.gguf"), folder / "mmproj-theirs.gguf"
            torch.testing.assert_close(values_of(ours), values_of(theirs))
            keys = {key: value for key, value in tg.GGUFFile(theirs).metadata.items() if key.startswith("clip.")}
            assert keys == {key: tg.GGUFFile(ours).metadata.get(key) for key in keys}
            media = ["--image", image, *["--audio", sound] * (name in HEARING), "--ignore-eos"]
            assert describe(files(name), ours, "Hello", *media).strip()


def test_smolvlm(tmp_path, monkeypatch, capsys):
    source, files = peer("llama_cpp_python-*/vendor/llama.cpp"), ["*.json", "*.txt", "model.safetensors"]
    checkpoint = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files))
    for name, options in {"theirs.gguf": [], "mmproj-theirs.gguf": ["--mmproj"]}.items():
        command = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint, "--outfile", tmp_path / name, *options]
        subprocess.run([*command, "--outtype", "f16"], check=True, capture_output=True)
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((110, 60, 290, 240), "red")
    image.save(tmp_path / "circle.png")

    question = "What shape is this?"
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    processors = tg.load_processor(tmp_path / "theirs.gguf"), transformers.AutoProcessor.from_pretrained(checkpoint)
    torch.testing.assert_close(*(dict(each.apply_chat_template(messages, **options)) for each in processors))

    one_tile = tg.load_processor(tmp_path / "theirs.gguf", do_image_splitting=False)
    inputs = one_tile.apply_chat_template(messages, **options)
    expected = logits(transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype="float32"), inputs)
    actual = logits(tg.from_pretrained(tmp_path / "theirs.gguf", mmproj=True), inputs)
    assert (actual - expected).abs().max() < 1e-2 * expected.abs().max()

    assert main(["convert", str(checkpoint), str(tmp_path / "ours.gguf")]) == 0
    edited(tmp_path / "mmproj-ours.gguf", {"clip.vision.preproc_image_size": 512}, name="mmproj-ours.gguf")  # for speed
    answer = describe(
        tmp_path / "ours.gguf", tmp_path / "mmproj-ours.gguf", question, "--image", tmp_path / "circle.png", tokens=10
    )
    assert b"circle" in answer.lower()

    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "circle.png"), question, "--model", str(tmp_path / "a.gguf")])
    runpy.run_path(Path(__file__).parents[3] / "examples/describe_image.py")
    assert "circle" in capsys.readouterr().out.splitlines()[-1].lower()
