"""The `torch-gguf` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from torch_gguf.cli import bench, chat, compare, convert, generate, info, inspect, perplexity, run, serve
from torch_gguf.errors import printable

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "run": run,
    "perplexity": perplexity,
    "compare": compare,
    "bench": bench,
    "inspect": inspect,
    "convert": convert,
    "info": info,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-gguf", description="Run, inspect and write GGUF models with PyTorch.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from, for a bug report")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except Exception as error:
        if options.traceback:
            print(printable(traceback.format_exc(), keep="\n"), file=sys.stderr)
        _say("error", error)
        return 1
    return 0


def _say(kind: str, problem: object) -> None:
    if isinstance(problem, OSError) and problem.filename and problem.strerror:
        problem = f"{problem.filename}: {problem.strerror}"
    lines = str(problem).split("\n")
    message = " ".join(line.strip() for line in lines if line.strip()) or type(problem).__name__
    print(f"torch-gguf: {kind}: {printable(message)}", file=sys.stderr)
