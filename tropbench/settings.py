"""Settings are frozen dataclasses that check their own ranges. This turns them into plain values and back."""

import dataclasses
import difflib
import importlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from tropbench.errors import InputError, expanded, first_line, require

_IN_WORDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list such as [1,2]",
    "dataclass_type": "a group of settings",
}


def _fraction(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, ZeroDivisionError):
            above, below = value.split("/")
            return float(above) / float(below)
    return value


Radius = Annotated[float, BeforeValidator(_fraction)]
"""A number, or a fraction such as 8/255."""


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

    def modules(self) -> list[str]:
        """The names of the modules whose code defines this option, and the options within it."""
        inner = (value for value in vars(self).values() if isinstance(value, Choice))
        return [type(self).__module__, *(name for choice in inner for name in choice.modules())]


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
    if isinstance(settings, Mapping):
        return {str(key): as_dict(value) for key, value in settings.items()}
    if isinstance(settings, tuple | list):
        return [as_dict(item) for item in settings]
    return str(settings) if isinstance(settings, Path) else settings


def flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under their dotted keys."""
    for key, value in values.items():
        yield from flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def describes(stored: Any, settings: Any) -> bool:
    """Whether `as_dict` gave `stored` for these settings, perhaps before some that are at their defaults existed."""
    if not (dataclasses.is_dataclass(settings) and isinstance(stored, Mapping)):
        return stored == as_dict(settings)
    present = as_dict(settings)
    return (stored.keys() <= present.keys() and stored.get("name") == present.get("name")) and all(
        describes(stored.get(field.name, as_dict(default_of(field))), getattr(settings, field.name))
        for field in dataclasses.fields(settings)
    )


def from_dict(kind: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Build settings of a dataclass from plain values. What is left out keeps its default."""
    values = dict(values)
    if issubclass(kind, Choice):
        require("name" in values, f"{prefix}* is set through its group, as in {kind.__name__.lower()}=NAME")
        kind = kind.named(values.pop("name"))
    keys = [field.name for field in dataclasses.fields(kind)]
    for key in values:
        require(key in keys, f"unknown key {prefix}{key}: {_suggest(str(key), keys)}")
    types = get_type_hints(kind, include_extras=True)
    arguments = {key: _checked(types[key], value, prefix + key) for key, value in values.items()}
    try:
        return kind(**arguments)
    except InputError as error:
        # A dataclass names its own field first, and does not know where it is nested.
        names_a_field = str(error).partition(" ")[0] in keys
        raise InputError(f"{prefix if names_a_field else ''}{error}") from None


def _suggest(key: str, keys: Iterable[str]) -> str:
    if "." in key:
        return "in a YAML file, indent each part of a dotted key under the one before"
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(keys) or 'none'}"


def _checked(kind: Any, value: Any, key: str) -> Any:
    members = (kind, *get_args(kind))
    if isinstance(value, Mapping) and (group := next(filter(dataclasses.is_dataclass, members), None)):
        return from_dict(group, value, f"{key}.")
    if Path in members and value is not None and (isinstance(value, str) or len(members) < 4):
        require(isinstance(value, str) and value, f"{key} must be a path, got {value!r}")
        return expanded(Path(value)).absolute()
    is_single = any(get_origin(each) is tuple for each in members) and not isinstance(value, list | tuple | dict | None)
    try:
        # Strict about JSON is what a user expects: a list is a tuple and 1 is a number, but true is not.
        return TypeAdapter(kind).validate_json(json.dumps([value] if is_single else value), strict=True)
    except ValidationError as error:
        expected = (
            _IN_WORDS.get(fault["type"]) or fault["msg"].removeprefix("Input should be ").replace("'", "")
            for fault in error.errors()
        )
        raise InputError(f"{key} must be {' or '.join(dict.fromkeys(expected))}, got {value!r}") from None
