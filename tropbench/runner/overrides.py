"""The user's KEY=VALUE words, read with Hydra's grammar but without its traps."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from tropbench.errors import InputError, require

MAX_JOBS = 1000
_PARSER = OverridesParser.create()

_POINTS_AND_FOLDERS = ("out", "store", "point", "origin", "data.cache")
_SWEPT_TEXT = ("checkpoint", "images", "fitted", "data.path", "model.weights", "model.factory")
TEXT_KEYS = _POINTS_AND_FOLDERS + _SWEPT_TEXT
"""Taken as typed. Hydra's grammar would reject accents, ~ and =, and read 2024_01 as a number."""


def is_hydras(key: str) -> bool:
    return key.lstrip("+").startswith(("hydra.", "hydra/"))


def parse(words: Iterable[str]) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        # The dataclasses decide which keys exist, so Hydra's + for a new key makes no difference.
        key = key if is_hydras(key) else key.lstrip("+")
        require(equals and key and not key.startswith("~"), f"expected KEY=VALUE, got {word!r}")
        require(key not in overrides, f"{key} is given twice")
        overrides[key] = value
    return overrides


def expand(overrides: Mapping[str, str], multirun: bool) -> list[tuple[dict[str, str], dict[str, str]]]:
    """For each job of the sweep: its overrides, and those of them that vary."""
    choices = {key: _choices(key, value, multirun) for key, value in overrides.items()}
    varying = [key for key, values in choices.items() if len(values) > 1]
    for key in varying:
        require(multirun, f"{key}={overrides[key]} has several values: add -m to sweep, or write a list as [1,2]")
        require(len(set(choices[key])) == len(choices[key]), f"{key}={overrides[key]} repeats a value")
    require(math.prod(map(len, choices.values())) <= MAX_JOBS, f"a sweep is limited to {MAX_JOBS:,} jobs")
    jobs = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    return [(job, {key: job[key] for key in varying}) for job in jobs]


def _choices(key: str, value: str, multirun: bool) -> list[str]:
    if key in TEXT_KEYS:
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            return [value[1:-1]]  # Quoted for Hydra, out of habit.
        return value.split(",") if multirun and key in _SWEPT_TEXT else [value]
    if key == "data.classes":
        return [value]
    override = parsed(key, value)
    if not override.is_sweep_override():
        return [value]
    require(override.is_discrete_sweep(), f"{key}={value} must list its values, as in 1,2,3 or range(1,4)")
    try:
        values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except HydraException, ValueError:
        values = []
    require(values, f"{key}={value} gives no values: list them, as in 1,2,3 or range(1,4)")
    return values


def value_of(key: str, value: str) -> Any:
    if key == "data.classes":  # Class names may hold any letter, and 007 is not 7.
        items = [item.strip(" '\"") for item in value[1:-1].split(",")]
        if value.startswith("{") and value.endswith("}"):
            pairs = [item.rpartition(":")[::2] for item in items]
            require(all(number.strip().isdecimal() for _, number in pairs), f"cannot read {key}={value}")
            return {name.strip(" '\""): int(number) for name, number in pairs}
        if value.startswith("[") and value.endswith("]"):
            return items
    return value.replace("${", "\\${") if key in (*TEXT_KEYS, "data.classes") else parsed(key, value).value()


def parsed(key: str, value: str) -> Override:
    try:
        return _PARSER.parse_override(f"{key}={value}")
    except HydraException:
        raise InputError(f"cannot read {key}={value}") from None
