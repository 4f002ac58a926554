"""Fuzzes the parser, and whatever gets past it through `inspect --check` and the writer. It needs atheris.

python tests/fuzz_parser.py CORPUS_FOLDER -max_total_time=600 -timeout=2 -rss_limit_mb=2048
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

from helpers.raw_files import DAMAGED, write_with_gguf_package

import torch_gguf as tg
from torch_gguf.checkpoint.tensors import stored
from torch_gguf.cli import main


def is_read(path):
    """Whether the file is accepted. Anything but a clean refusal or a faithful copy fails."""
    try:
        file, tensors = tg.GGUFFile(path), tg.load_file(path)
    except tg.GGUFError as error:
        assert path.name in str(error) and str(error).isprintable()
        return False
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.redirect_stderr(io.StringIO()) as error:
        status = main(["inspect", str(path), "--check"])
    assert status == 0 or "non-finite" in error.getvalue(), error.getvalue()
    assert not set(shown.getvalue()) & set("\x00\x07\x1b\r\x9b")

    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("split.")}
    metadata |= {"general.architecture": "test", "general.alignment": 32}
    tg.save_file(tensors, copy := path.with_name("copy.gguf"), metadata)
    assert repr(tg.GGUFFile(copy).metadata) == repr(metadata)  # NaN equals nothing
    assert contents(tg.load_file(copy)) == contents(tensors)
    return True


def contents(tensors):
    return [
        (name, t.shape, t.dtype, getattr(t, "format", None), bytes(stored(t).clone().untyped_storage().tolist()))
        for name, t in tensors.items()
    ]


def fuzz():
    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    write_with_gguf_package(corpus / "sound")
    for index, data in enumerate(DAMAGED.values()):
        (corpus / str(index)).write_bytes(data[:4096])
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch_gguf.file.", "torch_gguf.cli.")):
            own = [each for each in vars(module).values() if getattr(each, "__module__", None) == name]
            for member in own + [method for each in own for method in getattr(each, "__dict__", {}).values()]:
                if hasattr(member, "__code__"):
                    atheris.instrument_func(member)

    with tempfile.TemporaryDirectory() as folder:

        def run(data):
            Path(folder, "a.gguf").write_bytes(data)
            is_read(Path(folder, "a.gguf"))

        atheris.Setup(sys.argv, run)
        atheris.Fuzz()


if __name__ == "__main__":
    fuzz()
