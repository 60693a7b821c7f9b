"""When stored work may be used again.

An entry is found by a key, which covers the settings, the data and the code behind it. A key cannot know everything,
so each entry also carries evidence, such as some of the model's own answers, and is used only if that still holds.
"""

import ast
import hashlib
import json
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import numpy as np

from tropbench import __version__
from tropbench.errors import reading
from tropbench.settings import as_dict

Evidence = Mapping[str, Any]
"""From a thing's name to text, which must stay the same, or to numbers, which may differ by rounding."""

_PACKAGE = Path(__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def key(*parts: Any) -> str:
    """A file name that changes whenever any of the settings or plain values does."""
    return hashlib.sha256(json.dumps(as_dict(parts), sort_keys=True).encode()).hexdigest()[:16]


def changed(stored: Evidence, present: Evidence) -> list[str]:
    """The names of the things that are no longer as they were."""
    return [name for name in {**stored, **present} if not agree(stored.get(name, ""), present.get(name, ""))]


def agree(stored: Any, present: Any, tolerance: float = 2e-4) -> bool:
    """Numbers may differ by this share of their range, which covers another processor's rounding."""
    if isinstance(stored, str) or isinstance(present, str):
        return isinstance(stored, str) and isinstance(present, str) and stored == present
    stored, present = (np.nan_to_num(np.asarray(each, np.float64), posinf=0, neginf=0) for each in (stored, present))
    return stored.shape == present.shape and np.allclose(stored, present, 1e-6, tolerance * np.ptp(stored))


def file_digest(path: Path, kind: str = "file") -> str:
    if path.is_dir():
        return key([(file, file_digest(file, kind)) for file in sorted(path.rglob("*")) if file.is_file()])
    with reading(path, kind), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def release() -> str:
    """The version, and a digest of tropbench's own code, which tells the commits between two versions apart."""
    return f"{__version__}+{key(*map(file_digest, sorted(_PACKAGE.rglob('*.py'))))[:8]}"


def source_digest(module: str) -> str:
    """Of the one file of a user's module. Empty for tropbench's own."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return "" if module.startswith("tropbench.") else file_digest(Path(file)) if file else hashlib.sha256().hexdigest()


def code_digests(modules: Iterable[str]) -> dict[str, str]:
    """By module name, for these modules and all of the user's own that they import, inside functions too.

    The imports of an installed library are not followed, since they run to thousands of files.
    """
    given = [name for name in modules if name.partition(".")[0] not in ("tropbench", "torch")]
    waiting, digests = given.copy(), {}
    while waiting:
        name = waiting.pop()
        file = None if name in digests else _source_file(name)
        if file and (name in given or not _is_library(file)):
            digests[name] = file_digest(file)
            if not _is_library(file):
                waiting += _imports(file, name if file.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(digests.items()))


def code_key(modules: Iterable[str]) -> str:
    """For code that no answer of the model can vouch for. Code without a file, as in a notebook, never matches."""
    files = {name: _source_file(name) for name in modules if not name.startswith("tropbench.")}
    if not all(files.values()):
        return uuid.uuid4().hex
    digests = code_digests(files)
    for name, digest in digests.items():
        # A file that is edited while Python runs is no longer the code that runs. A reload brings a new spec.
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and vars(spec).setdefault("first_digest", digest) != digest:
            return uuid.uuid4().hex
    # Installing a library anew writes all its files, whichever of them changed.
    return key(digests, [file.stat().st_mtime_ns for file in files.values() if file and _is_library(file)])


def _is_library(file: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(is_installed) or file.is_relative_to(_STANDARD_LIBRARY) or file.is_relative_to(_PACKAGE)


def _source_file(name: str) -> Path | None:
    origin = getattr(sys.modules[name], "__file__", None) if name in sys.modules else getattr(_spec(name), "origin", "")
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


def _spec(name: str) -> ModuleSpec | None:
    """Unlike find_spec, this does not run the packages above the module."""
    package, _, own = name.rpartition(".")
    if not package:
        return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    folders = getattr(_spec(package), "submodule_search_locations", None)
    return PathFinder.find_spec(own, list(folders)) if folders else None


def _imports(file: Path, package: str) -> Iterator[str]:
    """Every name that may be a module, with the packages above it."""
    with reading(file, "source file"):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
