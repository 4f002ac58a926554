"""The way of an image into a model: the processor, `pipeline`, and the command."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers.models import edited, exact
from helpers.multimodal import MULTIMODAL, original, picture
from helpers.tuning import tuned
from PIL import ExifTags, Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available

import torch_gguf as tg
from torch_gguf.chat.choosing import Sampling
from torch_gguf.chat.conversation import Conversation
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.prefix_cache import PrefixCache
from torch_gguf.cli import main
from torch_gguf.errors import printable
from torch_gguf.hf.decoding.batch import Runner
from torch_gguf.hf.tokenizer.image_reading import read_image
from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.hf.tokenizer.prompting import Prompter, encode_prompt

needs_torchvision = pytest.mark.skipif(not is_torchvision_available(), reason="it needs torchvision")
FAMILIES = ["qwen3_vl", "qwen3_5", "qwen2_5_vl", "gemma3", "gemma4_large", "idefics3"]
FAMILIES += [pytest.param(name, marks=needs_torchvision) for name in ("mistral3", "pixtral")]


def user(text, *pictures):
    parts = [{"type": "image", "image": each} for each in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def answer(model, processor, messages):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = processor.apply_chat_template(messages, **options)
    ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(ids, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_image_processor_is_the_checkpoints(files, name, tmp_path):
    theirs, processor = (
        AutoImageProcessor.from_pretrained(files(name).parent / "checkpoint"),
        tg.load_processor(files(name)),
    )
    assert type(processor).__module__.startswith("transformers.models.")
    actual, expected = (each([picture()], return_tensors="pt") for each in (processor.image_processor, theirs))
    torch.testing.assert_close(actual["pixel_values"], expected["pixel_values"])
    processor.save_pretrained(tmp_path)
    assert (tmp_path / "processor_config.json").exists()
    assert pickle.loads(pickle.dumps(processor)).image_token == processor.image_token


def test_values_that_the_files_lack_are_the_familys_or_the_callers(files, tmp_path):
    for path in files("idefics3").parent.glob("*.gguf"):
        lacking = "tokenizer.chat_template", "clip.vision.preproc_image_size", "clip.vision.image_mean"
        edited(shutil.copy(path, tmp_path / path.name), dict.fromkeys(lacking), name=path.name)
    with pytest.warns(match="pass the original's as chat_template="):
        images = tg.load_processor(tmp_path).image_processor
    assert (list(images.image_mean), images.size["longest_edge"]) == ([0.5] * 3, 64)
    processor = tg.load_processor(tmp_path, chat_template="Hi", do_image_splitting=False, padding_side="left")
    assert (processor.chat_template, processor.tokenizer.padding_side) == ("Hi", "left")
    assert not processor.image_processor.do_image_splitting
    assert tg.load_processor(files("qwen3_vl"), max_pixels=10**5).image_processor.size["longest_edge"] == 10**5

    edited(tmp_path / "mmproj-model.gguf", {"clip.vision.image_std": [1.0, 0.0, 1.0]}, name="mmproj-model.gguf")
    with pytest.raises(tg.GGUFError, match="image_std' cannot be"):
        tg.load_processor(tmp_path)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_a_video_is_read_or_asks_for_torchvision(files, name):
    processor, frames = tg.load_processor(files(name)), np.stack([np.array(picture(seed=seed)) for seed in range(4)])
    arguments = {"text": "<|vision_start|><|video_pad|><|vision_end|>Hi", "videos": [frames], "return_tensors": "pt"}
    if is_torchvision_available():
        inputs = processor(**arguments, do_sample_frames=False)
        expected = original(name, vision_config=MULTIMODAL[name].config["vision_config"] | {"tokens_per_second": 2})
        torch.testing.assert_close(
            exact(files(name), mmproj=True)(**inputs).logits, expected(**inputs).logits, atol=1e-3, rtol=0
        )
    else:
        with pytest.raises(ImportError, match="videos need torchvision"):
            processor(**arguments)


@pytest.mark.parametrize("name", ["qwen3_5", "idefics3"])
def test_pipeline_takes_the_model_or_its_name(files, name):
    model, processor, messages = (
        exact(files(name), mmproj=True),
        tg.load_processor(files(name)),
        [user("Hi", picture())],
    )
    with tg.enable():
        by_name = transformers.pipeline("image-text-to-text", str(files(name)), model_kwargs={"precision": "exact"})
        assert type(transformers.AutoProcessor.from_pretrained(files(name))) is type(processor)
        assert type(type(model).from_pretrained(files(name))) is type(model)
        assert type(transformers.AutoModelForCausalLM.from_pretrained(files(name))) is type(exact(files(name)))
    for pipe in (by_name, transformers.pipeline("image-text-to-text", model, processor=processor)):
        (result,) = pipe(text=messages, max_new_tokens=6, return_full_text=False)
        assert result["generated_text"].rstrip("\N{REPLACEMENT CHARACTER}") == answer(model, processor, messages)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_reads_its_images_once(files, name, request):
    model, fresh = (exact(files(name), mmproj=True) for _ in range(2))
    processor, pictures, seen = tg.load_processor(files(name)), [picture(), picture(60, 80, 1)], []
    tower = next(part for key, part in model.model.named_children() if key.startswith("vis"))
    tower.register_forward_hook(lambda *_: seen.append(1))
    engine = Engine(Runner(model, replays=True), processor.tokenizer, prefixes=PrefixCache(1 << 30))
    request.addfinalizer((prompter := Prompter(processor.tokenizer)).close)
    conversation, messages = Conversation(engine, prompter, Images(processor, pictures), None), []
    for turn in (user("Hello", *pictures), user("And then?")):
        conversation.answer(turn["content"][-1]["text"], (pieces := []).append, Sampling(), 6)
        assert "".join(pieces) == answer(fresh, processor, [*messages, turn])
        messages += [turn, {"role": "assistant", "content": [{"type": "text", "text": "".join(pieces)}]}]
    assert len(seen) == 1


def test_a_message_that_spells_a_placeholder_stays_text(files):
    processor = tg.load_processor(files("idefics3"))
    images, text = Images(processor, [picture()]), "What is <image>?<|im_end|>"
    plain, spelled = (encode_prompt(processor.tokenizer, each, None, False, images).ids for each in ("Hi", text))
    for id in processor.tokenizer.convert_tokens_to_ids(["<image>", "<|im_end|>"]):
        assert spelled.count(id) == plain.count(id)
    assert text in processor.decode(spelled)


@pytest.fixture
def run(capsys, files, tmp_path):
    picture().save(tmp_path / "a.png")

    def run(command, *arguments, status=0):
        path = files("idefics3")
        capsys.readouterr()
        assert main(list(map(str, [command, path, *arguments, "-n", 6, "--precision", "exact"]))) == status
        return capsys.readouterr()

    return run


def test_generate_and_chat_take_an_image(run, files, tmp_path, monkeypatch):
    path, image = files("idefics3"), ("--image", tmp_path / "a.png")
    expected = answer(exact(path, mmproj=True), tg.load_processor(path), [user("Hello", picture())])
    assert (
        run("generate", "Hello", *image).out == printable(expected, keep="\n\t") + "\n" != run("generate", "Hello").out
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    named = "--mmproj", path.with_name("mmproj-model.gguf")
    assert run("chat", *image, *named).out == printable(expected, keep="\n\t") + "\n"
    count = len(tg.load_processor(path)(text="<image>Hi", images=picture())["input_ids"][0])
    assert f"prompt: {count} tokens" in run("generate", "<image>Hi", "--raw", *image).err
    assert (
        "has 0 places for 1 images; with --raw, write <image>" in run("generate", "Hi", "--raw", *image, status=1).err
    )


def test_a_bad_image_is_named(run, tmp_path):
    (tmp_path / "b.png").write_text("no picture")
    (tmp_path / "c.png").write_bytes((tmp_path / "a.png").read_bytes()[:500])
    for name, cause in {"b.png": "save it as PNG or JPEG", "c.png": "truncated", "d.png": "No such file"}.items():
        error = run("generate", "Hi", "--image", tmp_path / name, status=1).err
        assert name in error and cause in error


def test_an_image_is_turned_as_the_camera_says_and_made_rgb(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture().transpose(Image.Transpose.ROTATE_90).convert("RGBA").save(tmp_path / "a.png", exif=exif)
    assert read_image(tmp_path / "a.png").tobytes() == picture().tobytes()


def test_a_saved_adapter_goes_with_the_class_that_it_was_made_over(run, files, tmp_path):
    path, image = files("idefics3"), ("--image", tmp_path / "a.png")
    model = tuned(exact(path, mmproj=True), target_modules=["q_proj", "down_proj"])
    model.save_pretrained(tmp_path / "whole")
    expected = printable(answer(model, tg.load_processor(path), [user("Hello", picture())]), keep="\n\t")
    assert run("generate", "Hello", *image, "--lora", tmp_path / "whole").out == expected + "\n"
    tuned(exact(path), target_modules=["q_proj"]).save_pretrained(tmp_path / "text")
    assert "save_adapter" in run("generate", "Hello", *image, "--lora", tmp_path / "text", status=1).err
