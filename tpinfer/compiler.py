"""Compiles the CPU kernels for this machine's processor, and keeps the result. It needs no torch to start."""

import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

from tpinfer.errors import TpinferError, first_line

KERNELS = Path(__file__).with_name("kernels")
FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi")
THIS_MACHINE = ("-march=native",)
#: Arguments of each function: p a pointer, l a long, f a float.
SIGNATURES = {
    "set_threads": "l",
    "linear": "pplplp",
    "experts": "ppllpllppp",
    "rms_norm": "plflplpfpp",
    "silu_and_multiply": "lpllp",
    "gelu": "lplp",
    "route": "lpllllpp",
    "rope": "lppllllp",
    "store_heads": "lppppfpfpppppll",
    "decode_attention": "llpppplllllflfpp",
    "attend": "lppplflp",
    "delta_rule": "lpppppppplllllp",
    "all_reduce": "pllllpl",
}

_compiling = threading.Lock()


class Unavailable(TpinferError):
    """The kernels cannot be built here. The message says why."""


def compiled_kernels(target: tuple[str, ...] = THIS_MACHINE) -> Path:
    """A shared library. If another thread is making it, this waits."""
    with _compiling:
        return _compiled(target)


@functools.cache
def _compiled(target: tuple[str, ...]) -> Path:
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target]
    try:
        # The compiler's own macros name its version and every instruction set in use. Keyed by them, one cache
        # can serve the unlike nodes of a cluster.
        macros = sorted(_run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
        sources = [_source().encode(), *map(Path.read_bytes, sorted(KERNELS.glob("*.[ch]")))]
        key = hashlib.sha256(b"".join([*macros, *sources])).hexdigest()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpinfer"
        built = cache / f"native-{key[:20]}.so"
        if not built.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                Path(folder, "all.c").write_text(_source())
                _run([*command, f"-I{KERNELS}", f"{folder}/all.c", "-lm", "-o", f"{folder}/native.so"])
                os.replace(f"{folder}/native.so", built)
    except OSError as error:
        cause = f"no C compiler `{command[0]}`" if error.filename == command[0] else first_line(error)
        raise Unavailable(cause) from None
    return built


def _source() -> str:
    """The kernels, and `play`, which makes a list of calls to them. Each argument is the Word member of its letter."""
    cases = []
    for number, (name, signature) in enumerate(SIGNATURES.items()):
        arguments = ", ".join(f"at[{place}].{letter}" for place, letter in enumerate(signature, 1))
        cases.append(f"case {number}: {name}({arguments}); at += {1 + len(signature)}; break;")
    return f"""#include "native.c"
        typedef union {{ void *p; long l; double f; }} Word;
        void play(const Word *at, long count) {{
            for (const Word *end = at + count; at < end;) switch (at->l) {{ {" ".join(cases)} }}
        }}"""


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        said = done.stderr.decode(errors="replace").splitlines()
        raise Unavailable(f"`{command[0]}` failed: {next((line for line in said if 'error' in line), done.returncode)}")
    return done.stdout
