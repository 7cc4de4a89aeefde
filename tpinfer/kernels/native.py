"""Compiles the CPU kernels for this machine's processor on first use, and keeps the result."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tpinfer.errors import TpinferError, first_line

SOURCES = [Path(__file__).with_name(name) for name in ("native.c", "vectors.h", "matmul.h", "attention.h")]
FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi")
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, "fp8": 3, "int4": 4, "int8": 5}

#: Arguments of each function: p a pointer, l a long, f a float.
SIGNATURES = {
    "set_threads": "l",
    "linear": "pplplp",
    "experts": "ppllpllppp",
    "rms_norm": "plflplp",
    "rope": "lppllllppl",
    "decode_attention": "llpppppplllllflfpp",
    "attend": "lppplflp",
    "delta_step": "lppppppplllllp",
    "all_reduce": "pllllpl",
}


class Unavailable(TpinferError):
    """The kernels cannot be built here. The message says why."""


@functools.cache
def library(target: tuple[str, ...] = ("-march=native",)) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target]
    try:
        # The compiler's own macros name its version and every instruction set in use. Keyed by them, one cache
        # can serve the unlike nodes of a cluster.
        macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
        key = hashlib.sha256(b"".join([*sorted(macros.splitlines()), *map(Path.read_bytes, SOURCES)])).hexdigest()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpinfer"
        built = cache / f"native-{key[:20]}.so"
        if not built.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                _run([*command, str(SOURCES[0]), "-lm", "-o", f"{folder}/native.so"])
                os.replace(f"{folder}/native.so", built)
        loaded = ctypes.CDLL(str(built))
    except OSError as error:
        cause = f"no C compiler `{command[0]}`" if error.filename == command[0] else first_line(error)
        raise Unavailable(cause) from None
    kinds = {"p": ctypes.c_void_p, "l": ctypes.c_long, "f": ctypes.c_float}
    for name, signature in SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [kinds[letter] for letter in signature], None
    return loaded


_tape: list[Callable[[], object]] | None = None


def call(function: Callable[..., None], *args: object) -> None:
    function(*args)
    if _tape is not None:
        _tape.append(functools.partial(function, *args))


@contextmanager
def taping(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Add each native call to `calls`, since torch cannot see them."""
    global _tape
    _tape = calls
    try:
        yield
    finally:
        _tape = None


def builds() -> bool:
    try:
        return bool(library())
    except Unavailable:
        return False


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        said = done.stderr.decode(errors="replace").splitlines()
        raise Unavailable(f"`{command[0]}` failed: {next((line for line in said if 'error' in line), done.returncode)}")
    return done.stdout
