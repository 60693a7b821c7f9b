"""From overrides to a command's settings: Hydra composes the YAML files, and the dataclasses check the result."""

import copy
import functools
import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

import tropbench
from tropbench.commands.base import Experiment
from tropbench.errors import InputError, first_line, reading, require
from tropbench.runner.overrides import TEXT_KEYS, parsed
from tropbench.settings import from_dict, import_users_module

_PACKAGE = Path(tropbench.__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package once installed, and beside it in a checkout."""


@dataclass(frozen=True)
class Recipe:
    command: str
    sweep: dict[str, str]
    keys: list[str]
    """Its top-level keys, which count as set by the user."""


def command_module(command: str) -> ModuleType:
    return importlib.import_module(f"tropbench.commands.{command}")


def read_recipe(name: str) -> Recipe:
    found = [path for folder in _folders() if (path := folder / "experiment" / f"{name}.yaml").exists()]
    require(found, _unknown_option("experiment", name))
    with reading(found[0], "recipe"), _hydra_errors():
        recipe = OmegaConf.load(found[0])
        if not isinstance(recipe, DictConfig):
            raise InputError(f"recipe {found[0]} must hold KEY: VALUE lines, not a list")
        sweep = OmegaConf.select(recipe, "hydra.sweeper.params") or {}
        return Recipe(
            recipe.get("command") or "", {key: str(value) for key, value in sweep.items()}, list(map(str, recipe))
        )


def settings_for(command: str, overrides: Mapping[str, str]) -> Experiment:
    """Checked, but not yet resolved against files."""
    groups = {key: value for key, value in overrides.items() if _is_group(command, key, value)}
    # Said here, a recipe's package does not depend on a header comment, which Hydra misses below a `---`.
    choices = (f"{key}{'@_global_' * (key == 'experiment')}={value}" for key, value in groups.items())
    config = copy.deepcopy(composed_groups(command, *choices))
    with _hydra_errors():
        for key, value in overrides.items():
            if key not in groups and key not in TEXT_KEYS:
                # The defaults live in the dataclasses, so to Hydra most keys are new.
                OmegaConf.update(config, key, parsed(key, value).value(), force_add=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    values.pop("command", None)
    for key in overrides.keys() & TEXT_KEYS:
        group, _, field = key.rpartition(".")
        (values.setdefault(group, {}) if group else values)[field] = overrides[key]
    for group in values.values():
        # A user's own option names the module that defines it.
        if isinstance(group, dict) and "module" in group:
            import_users_module(group.pop("module"))
    return from_dict(command_module(command).Settings, values)


@functools.cache
def composed_groups(command: str, *choices: str) -> DictConfig:
    """Composing takes a tenth of a second, and the jobs of a sweep mostly choose the same groups."""
    config = compose(command, choices)
    with open_dict(config):
        del config["hydra"]
    return config


def compose(root: str, words: Iterable[str]) -> DictConfig:
    with _hydra_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(root, [*search_path(), *words], return_hydra_config=True)


def search_path() -> list[str]:
    """A conf folder in the current folder adds the user's own options and recipes."""
    return [f"hydra.searchpath=[{quoted(f'file://{folder}')}]" for folder in _folders()[1:]]


def quoted(text: object) -> str:
    escaped = str(text).replace("'", "\\'").replace("${", "\\${")
    return f"'{escaped}'"


def _folders() -> list[Path]:
    own = Path.cwd() / "conf"
    return [CONF, own] if own.is_dir() and own != CONF else [CONF]


def options(group: str) -> list[str]:
    return sorted({path.stem for folder in _folders() for path in (folder / group).glob("*.yaml")})


def _unknown_option(group: str, name: str) -> str:
    return f"unknown choice {group}={name}: choose from {', '.join(options(group))}"


def _is_group(command: str, key: str, value: str) -> bool:
    require(not key.endswith(".name"), f"choose with {key.removesuffix('.name')}={value}, not {key}=")
    if not key.isidentifier() or not options(key):
        return False
    has_group = key == "experiment" or key in command_module(command).Settings.__dataclass_fields__
    require(has_group, f"unknown key {key}: {command} has no such group")
    require(value in options(key), _unknown_option(key, value))
    return True


@contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        choices = f": choose from {', '.join(error.options)}" if error.options else ""
        raise InputError(first_line(error) + choices) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(first_line(error)) from error
    except UnicodeDecodeError as error:
        raise InputError(f"a config file in {_folders()[-1]} is not UTF-8: {error}") from error
    except YAMLError as error:
        raise InputError(f"a config file is not valid YAML: {error}") from error
