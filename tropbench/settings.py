"""Settings are frozen dataclasses that check themselves. This turns them into plain values and back."""

import dataclasses
import difflib
import hashlib
import importlib
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from tropbench.errors import InputError, first_line, require

T = TypeVar("T")

_IN_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
    NoneType: "null",
}


class Choice:
    """Settings that are one option of a group, such as `gd=facet`. Each subclass with a `name` is an option."""

    name: ClassVar[str]

    @classmethod
    def options(cls) -> dict[str, type[Self]]:
        found = {cls.name: cls} if "name" in vars(cls) else {}
        for subclass in cls.__subclasses__():
            found |= subclass.options()
        return found

    @classmethod
    def named(cls, name: str) -> type[Self]:
        """Look among the classes already imported, so that a name read from a file never runs code."""
        options = cls.options()
        require(name in options, f"unknown {cls.__name__.lower()} {name!r}: choose from {', '.join(options)}")
        return options[name]

    def digest(self) -> str:
        """What else than its settings determines the option: for a user's own, the file that defines it."""
        module = type(self).__module__
        return "" if module.startswith("tropbench.") else source_digest(sys.modules[module])


def source_digest(module: ModuleType) -> str:
    file = getattr(module, "__file__", None)
    return hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()


def import_users_module(name: str) -> ModuleType:
    """Import a module that the user named, from the current folder or the environment."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(f"cannot import {name}: {first_line(error)}") from error


def as_dict(settings: Any) -> Any:
    if dataclasses.is_dataclass(settings):
        name: dict[str, Any] = {"name": settings.name} if isinstance(settings, Choice) else {}
        return name | {f.name: as_dict(getattr(settings, f.name)) for f in dataclasses.fields(settings)}
    if isinstance(settings, tuple | list):
        return [as_dict(item) for item in settings]
    return str(settings) if isinstance(settings, Path) else settings


def fingerprint(*parts: Any) -> str:
    """A file name that changes whenever any of the settings or plain values does."""
    return hashlib.sha256(json.dumps(as_dict(parts), sort_keys=True).encode()).hexdigest()[:16]


def from_dict(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build settings from plain values. What is left out keeps the dataclass's default."""
    values = dict(values)
    concrete: Any = kind
    if issubclass(kind, Choice):
        require("name" in values, f"{prefix}* is set through its group, as in {kind.__name__.lower()}=NAME")
        concrete = kind.named(values.pop("name"))
    keys = [field.name for field in dataclasses.fields(concrete)]
    for key in values:
        require(key in keys, f"unknown key {prefix}{key}: {_suggest(key, keys)}")
    types = get_type_hints(concrete)
    arguments = {key: _convert(types[key], value, prefix + key) for key, value in values.items()}
    try:
        return concrete(**arguments)
    except InputError as error:
        # A dataclass names its own field first, and does not know where it is nested.
        names_a_field = str(error).partition(" ")[0] in keys
        raise InputError(f"{prefix if names_a_field else ''}{error}") from None


def _suggest(key: str, keys: Iterable[str]) -> str:
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(keys) or 'none'}"


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin = get_origin(kind)
    if origin in (Union, UnionType):
        for member in get_args(kind):
            if _fits(member, value):
                return _convert(member, value, key)
    require(_fits(kind, value), f"{key} must be {_describe(kind)}, got {value!r}")
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(get_args(kind)[0], item, key) for item in items)
    if kind is Path:
        return Path(value).expanduser().absolute()
    if isinstance(value, Mapping):
        return from_dict(kind, value, f"{key}.")
    return float(value) if kind is float else value


def _fits(kind: Any, value: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, list | tuple) or _fits(get_args(kind)[0], value)
    if kind is Path:
        return isinstance(value, str) and value != ""
    if kind in _IN_WORDS:
        return type(value) is kind or (kind is float and type(value) is int)
    return isinstance(value, Mapping) and isinstance(kind, type)


def _describe(kind: Any) -> str:
    if get_origin(kind) is tuple:
        return "a list such as [1,2]"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return " or ".join(map(_describe, get_args(kind))) or _IN_WORDS.get(kind, "a group of settings")
