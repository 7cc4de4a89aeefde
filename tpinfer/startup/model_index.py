"""Keeps Transformers' index of its models on disk. It otherwise reads thousands of its own files at every import."""

import hashlib
import marshal
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tpinfer.locations import cache_folder

MODULE, FUNCTION = "transformers.utils.import_utils", "define_import_structure"


def keep_model_index() -> None:
    if MODULE not in sys.modules and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    """Wraps the function as soon as its module has run, since importing Transformers goes straight on to call it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == MODULE else None
        if spec:
            run = spec.loader.exec_module

            def run_and_wrap(module: ModuleType) -> None:
                run(module)
                setattr(module, FUNCTION, _kept(getattr(module, FUNCTION)))

            spec.loader.exec_module = run_and_wrap
        return spec


def _kept(make_index: Callable[..., Any]) -> Callable[..., Any]:
    def index(module_path: Any, prefix: str | None = None) -> Any:
        folder = Path(str(module_path).removesuffix("__init__.py"))
        if folder.name != "models":  # one model's own index is quickly made
            return make_index(module_path, prefix)
        # Installing another version, or adding a model, changes these.
        changed = [os.stat(path).st_ctime_ns for path in (folder, folder.with_name("__init__.py"))]
        key = hashlib.sha256(ascii((module_path, prefix, changed, sys.version)).encode()).hexdigest()[:20]
        path = cache_folder() / f"models-{key}.marshal"
        with suppress(OSError, EOFError, ValueError, TypeError):
            return marshal.loads(path.read_bytes())
        made = make_index(module_path, prefix)
        with suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as draft:
                Path(draft, "index").write_bytes(marshal.dumps(made))
                os.replace(Path(draft, "index"), path)
        return made

    return index
