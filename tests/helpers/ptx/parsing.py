"""Splits the text of a PTX kernel into instructions."""

import functools
import re
from typing import NamedTuple

_TYPE = re.compile(r"[bsuf]\d+(x2)?|bf16(x2)?|tf32|pred")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([a-z]\w*)([\w.:]*)(?:\s+(.*))?", re.S)


class Instruction(NamedTuple):
    name: str
    modifiers: tuple  # all that follows the name, without the types
    types: tuple
    operands: tuple  # Each is a string, or a tuple of them for a vector.
    guard: str | None
    text: str


class Code(NamedTuple):
    instructions: list
    labels: dict


def _operand(text):
    return tuple(text.strip("{}").split(",")) if text[0] == "{" else text


@functools.lru_cache(64)
def parse(ptx):
    body = ptx[ptx.index("\n{", ptx.index(".entry")) :].partition(".section")[0]
    body = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", body, flags=re.M)
    code = Code([], {})
    for statement in re.sub(r"^\s*([$\w]+:)\s*$", r";\1;", body, flags=re.M).split(";"):
        text = statement.lstrip("{} \t\n").rstrip()
        if text.endswith(":"):
            code.labels[text[:-1]] = len(code.instructions)
        elif text and text[0] != ".":  # A register needs no declaration here.
            guard, name, suffix, rest = _INSTRUCTION.fullmatch(text).groups()
            parts = [part.partition("::")[0] for part in suffix.split(".")[1:]]
            modifiers, types = (tuple(p for p in parts if bool(_TYPE.fullmatch(p)) == kind) for kind in (False, True))
            operands = tuple(map(_operand, re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest or ""))))
            code.instructions.append(Instruction(name, modifiers, types, operands, guard, " ".join(text.split())))
    return code
