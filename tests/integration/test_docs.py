"""The manual's samples run as they are printed, in a folder of tiny models, and its links lead somewhere."""

import doctest
import importlib.metadata
import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers.comfy_files import SMALL_FLUX, flux_weights, write
from helpers.models import TEXTS, byte_level_tokenizer, tiny_model
from helpers.multimodal import original, picture, tokenizer_of
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.cli import main

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
API = runpy.run_path(ROOT / "docs/make_api.py")
PUBLIC = dict(API["public"]())


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL))


def commands(page):
    return [line for block in blocks(page, "sh") for line in block[1].splitlines() if line.startswith("torch-gguf ")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Everything that a sample names. A Hub repository is a folder of that name."""
    from diffusers import FluxTransformer2DModel

    folder = tmp_path_factory.mktemp("files")
    model, tokenizer = tiny_model(intermediate_size=256), byte_level_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    (folder / "org/Model-GGUF").mkdir(parents=True)
    for name in ("model.gguf", "org/Model-GGUF/Model-Q4_K_M.gguf"):
        tg.save_model(model, folder / name, tokenizer, "Q4_K_M")
    (folder / "org/Vision-GGUF").mkdir()
    for name in ("vision.gguf", "org/Vision-GGUF/Vision-Q4_K_M.gguf"):
        tg.save_model(original("idefics3"), folder / name, tokenizer_of("idefics3"), "Q4_K_M")
    picture().save(folder / "photo.png")
    (folder / "text.txt").write_text("".join(TEXTS) * 10, encoding="utf-8")
    tg.Importance.collect(model, tokenizer, TEXTS[0]).save(folder / "imatrix.gguf")
    tg.save_adapter(tuned(tg.from_pretrained(folder / "model.gguf"), target_modules=["q_proj"]), folder / "lora.gguf")
    network = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.GELU(), torch.nn.Linear(64, 10))
    write(folder / "network.gguf", network.state_dict(), architecture="network")
    FluxTransformer2DModel(**SMALL_FLUX).save_config(folder / "flux/transformer")
    write(folder / "flux1-dev-Q4_K_S.gguf", flux_weights(SMALL_FLUX), "Q4_K")
    return folder


@pytest.mark.filterwarnings("error:.* has no packed form")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or commands(page)], ids=lambda p: p.stem
)
def test_the_samples_of_a_page_run_in_order(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    names = {}
    for block in blocks(page, "python"):
        lines_above = "\n" * PAGES[page].count("\n", 0, block.start(1))  # so that a traceback points into the page
        exec(compile(lines_above + block[1], page, "exec"), names)
    for command in commands(page):
        assert main(shlex.split(command, comments=True)[1:]) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_scripts_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for script in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", PAGES[page]):
        assert (ROOT / script).exists()


def test_the_api_reference_is_current():
    assert PAGES[ROOT / "docs/api.md"] == API["page"](), "run python docs/make_api.py"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_and_its_example_runs(name, files, tmp_path, monkeypatch):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"^    (\w+(?:, \w+)*): ", text, re.MULTILINE))))
    assert set(re.findall(r"(?:\(|, )\**(\w+)", API["signature"](PUBLIC[name]))) - {"attributes"} <= documented
    if inspect.isroutine(PUBLIC[name]) and inspect.signature(PUBLIC[name]).return_annotation is not None:
        assert "Returns:" in text
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    example = doctest.DocTestParser().get_doctest(
        text, {"tg": tg, "torch": torch, "peft": peft, "transformers": transformers}, name, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_the_version_is_the_installed_one():
    assert tg.__version__ == importlib.metadata.version("torch-gguf")
