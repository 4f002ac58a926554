"""Run a Python script or a command, with GGUF models loading by name."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help="a Python script, or a command such as lm_eval or trl")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the program's own")


def run(options: argparse.Namespace) -> None:
    def before(name: str, folder: object) -> str:
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))

    paths = {"PYTHONPATH": Path(__file__).with_name("startup"), "PATH": sysconfig.get_path("scripts")}
    environment = os.environ | {name: before(name, folder) for name, folder in paths.items()}
    if options.program.endswith(".py") and os.path.isfile(options.program):
        command = [sys.executable, options.program, *options.arguments]
    elif found := shutil.which(options.program, path=environment["PATH"]):
        command = [found, *options.arguments]
    else:
        raise FileNotFoundError(f"{options.program} is neither a Python script nor a command")
    if sys.platform == "win32":  # whose `exec` does not keep the shell waiting
        raise SystemExit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)
