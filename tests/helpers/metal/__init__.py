"""Runs Metal source on CPU tensors, as a stand-in for `torch.mps.compile_shader`.

Clang compiles a shader twice over `include/metal_stdlib`: with address spaces, to refuse what Apple's compiler would,
and with sanitizers, to run it. `runtime.cpp` then checks bounds, alignment, races and barriers. This shows nothing of
Apple's code generator, or of speed.
"""

import ctypes
import functools
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

HERE = Path(__file__).parent
MOST_BUFFERS, MOST_THREADS = 31, 1024
IS_AVAILABLE = sys.platform == "linux" and bool(shutil.which("clang++"))

_CLANG = ["clang++", f"-I{HERE / 'include'}"]
_LANGUAGE = ["-xc++", "-std=c++14", "-nostdinc", "-fno-exceptions", "-fno-rtti", "-flax-vector-conversions=none"]
_LANGUAGE += ["-Xclang", "-fnative-half-type", "-Xclang", "-fnative-half-arguments-and-returns"]
_LANGUAGE += ["-mf16c"] * (platform.machine() == "x86_64")
# A cast in C's style could change a pointer's address space.
_STRICT = ["-fsyntax-only", "-DADDRESS_SPACES", "-Wall", "-Wold-style-cast", "-Wno-unused-const-variable", "-Werror"]
_CHECKED = ["-fsanitize=thread,alignment,array-bounds,shift-exponent,integer-divide-by-zero", "-w"]
_CHECKED += ["-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-tsan-instrument-memintrinsics=0"]
_FOLDER = tempfile.TemporaryDirectory()

dispatches = []  # the name of each kernel that has run


class Fault(Exception):
    """A kernel has done what a GPU may punish. No code of the product catches this."""


def _clang(*arguments, source=None):
    done = subprocess.run([*_CLANG, *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise SyntaxError(done.stderr)


@functools.cache
def _runtime():
    path = Path(_FOLDER.name, "runtime.so")
    _clang("-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", HERE / "runtime.cpp", "-o", path)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.dispatch.restype = ctypes.c_char_p
    return library


def _check_rules_of_metal(code):
    """Those that C++ does not have, whatever its address spaces."""
    qualified = re.sub(r"\b(device|constant|threadgroup|thread)( const)? [\w:]+[*&]", "", code)
    if found := re.search(r"\w+[*&][ ,)>].*", qualified):
        raise SyntaxError(f"error: a pointer or a reference needs an address space: {found[0]}")
    if found := re.search(r"^(?!constant |typedef |struct |template |inline |kernel )\w.*", code, re.M):
        raise SyntaxError(f"error: a variable of the program must be `constant`: {found[0]}")
    if found := re.search(r"\bstatic\b.*|\blong long\b.*|\[[&=]?\] *\(.*", code):
        raise SyntaxError(f"error: Metal 3.1 has no static variables, `long long` or lambdas: {found[0]}")


def _entry(name, parameters):
    """A function that calls the kernel with a dispatch's buffers and a thread's place."""
    passed = []
    for index, parameter in enumerate(parameters):
        if attribute := re.search(r"(\w+) \w+ \[\[(\w+)\]\]", parameter):
            field = f"place.{attribute[2]}"
            passed.append(field if attribute[1] == "uint" else f"{attribute[1]}({field}[0], {field}[1])")
        else:
            kind, is_reference = re.fullmatch(r"(.*?)(?:\*|(&)) \w+", parameter).groups()
            passed.append(f"{'*' * bool(is_reference)}static_cast<{kind}*>(buffers[{index}])")
    return f'extern "C" void entry(void* const* buffers, const Place& place) {{ {name}({", ".join(passed)}); }}'


def compile_shader(source):
    """Raises SyntaxError, as torch's does. A source has one kernel."""
    source.encode("ascii")  # as torch hands it to Metal
    code = re.sub(r"//.*", "", source)
    _check_rules_of_metal(code)
    ((name, listed),) = re.findall(r"kernel void (\w+)\(([^)]*)\)", code)
    parameters = [parameter.strip() for parameter in listed.split(",")]
    code = re.sub(r"\[\[\w+\]\]", "", re.sub(r"^( +)(threadgroup \w+ \w+\[)", r"\1static \2", code, flags=re.M))
    _clang(*_LANGUAGE, *_STRICT, "-Wno-unused-function", "-", source=code)

    path = Path(_FOLDER.name, hashlib.sha1(code.encode()).hexdigest() + ".so")
    if not path.exists():
        program = f"{code}\n{_entry(name, parameters)}"
        _clang(*_LANGUAGE, *_CHECKED, "-shared", "-fPIC", "-nostdlib", "-o", path, "-", source=program)
    _runtime()
    buffers = [parameter for parameter in parameters if "[[" not in parameter]
    return SimpleNamespace(**{name: functools.partial(_dispatch, name, ctypes.CDLL(path).entry, buffers)})


def _as_buffer(parameter, value):
    """As torch converts it. A sequence takes the type of its first number."""
    if torch.is_tensor(value):
        assert parameter.startswith("device"), parameter
        return value
    is_float = isinstance(value[0] if isinstance(value, tuple | list) else value, float)
    assert parameter.startswith("constant") and is_float == parameter.startswith("constant float"), parameter
    return torch.tensor(value, dtype=torch.float32 if is_float else torch.int64)


def _dispatch(name, entry, parameters, *values, threads, group_size, error_buf_idx=None):
    assert min(threads) > 0 and group_size[0] * group_size[1] <= MOST_THREADS and len(parameters) <= MOST_BUFFERS
    dispatches.append(name)
    with torch._C._DisableTorchDispatch():  # A test that lists a step's operators must not see these.
        errors = torch.zeros(1, dtype=torch.int32)
        values = list(values)
        if error_buf_idx is not None:
            values.insert(error_buf_idx, errors)
        tensors = [_as_buffer(*pair) for pair in zip(parameters, values, strict=True)]
        extents = []
        for parameter, tensor in zip(parameters, tensors, strict=True):
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            extents += tensor.data_ptr(), span * tensor.itemsize, "const" not in parameter and tensor is not errors
        fault = _runtime().dispatch(
            entry,
            (ctypes.c_void_p * (MOST_BUFFERS + 1))(*extents[::3]),
            (ctypes.c_int64 * len(extents))(*extents),
            len(tensors),
            *((ctypes.c_uint * 2)(*sizes) for sizes in (threads, group_size)),
        )
        if fault:
            raise Fault(f"{fault.decode()} in {name}")
        if errors.item():
            raise torch.AcceleratorError(f"{name} reported an index that is out of range")
