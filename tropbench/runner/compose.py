"""From overrides to a command's settings: Hydra composes the YAML files, and the dataclasses check the result."""

import copy
import functools
import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

import tropbench
from tropbench.commands.base import Experiment
from tropbench.errors import InputError, first_line, reading, require
from tropbench.runner.overrides import is_hydras, parse, value_of
from tropbench.settings import flat, from_dict, import_users_module

_PACKAGE = Path(tropbench.__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package once installed, and beside it in a checkout."""

_USED_OF_HYDRAS = ("hydra/launcher", "hydra.launcher.", "hydra.sweeper.params.")


@dataclass(frozen=True)
class Composition:
    """What the YAML files say for one choice of groups."""

    config: DictConfig
    written: frozenset[str]
    """The keys that a recipe or the user's own files set. They count as set on the command line."""
    sweep: Mapping[str, str]
    launcher: Mapping[str, Any]


def command_module(command: str) -> ModuleType:
    return importlib.import_module(f"tropbench.commands.{command}")


def recipe_command(name: str) -> str:
    """The command that a recipe is for, or nothing if it is for any."""
    require(name in options("experiment"), _unknown_option("experiment", name))
    return _load(f"experiment/{name}").get("command") or ""


def composition(command: str, overrides: Mapping[str, str]) -> Composition:
    words = []
    for key, value in overrides.items():
        if is_hydras(key):
            _require_used(key)
        if is_hydras(key) or _is_group(command, key, value):
            # Said here, a recipe's package does not depend on a header comment, which Hydra misses below a `---`.
            words.append(f"{key}{'@_global_' * (key == 'experiment')}={value}")
    return composed(command, *words)


def settings_for(command: str, overrides: Mapping[str, str]) -> Experiment:
    """Checked, but not yet resolved against files."""
    config = copy.deepcopy(composition(command, overrides).config)
    with _hydra_errors():
        for key, value in overrides.items():
            if not (is_hydras(key) or _is_group(command, key, value)):
                # The defaults live in the dataclasses, so to Hydra most keys are new.
                OmegaConf.update(config, key, value_of(key, value), force_add=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    values.pop("command", None)
    for group in values.values():
        # A user's own option names the module that defines it.
        if isinstance(group, dict) and "module" in group:
            import_users_module(group.pop("module"))
    return from_dict(command_module(command).Settings, values)


@functools.cache
def composed(command: str, *words: str) -> Composition:
    """Composing takes a tenth of a second, and the jobs of a sweep mostly choose the same groups."""
    Plugins.instance().register(_Packaged)
    with _hydra_errors(), hydra.initialize_config_dir(str(_folders()[0]), "tropbench", version_base="1.3"):
        loader, arguments = GlobalHydra.instance().config_loader(), list(words)
        config = hydra.compose(command, arguments, return_hydra_config=True)
        written: set[str] = set()
        OmegaConf.set_struct(config, False)
        own = config.pop("hydra")
        for default in loader.compute_defaults_list(command, arguments, RunMode.RUN).defaults:
            written |= _apply_users_file(config, default.config_path or "", default.package or "")
        for group, option in own.runtime.choices.items():
            if isinstance(config.get(group), DictConfig):
                config[group].setdefault("name", option)
        sweep = parse(f"{key}={value}" for key, value in (own.sweeper.get("params") or {}).items())
        launcher: Any = OmegaConf.to_container(own.launcher)
    if (name := own.runtime.choices["hydra/launcher"]) in options("cluster"):
        said = written | {word.partition("=")[0].lstrip("+") for word in words}
        if said & {"hydra.launcher.mem_per_cpu", "hydra.launcher.mem_per_gpu"}:
            said.add("hydra.launcher.mem_gb")  # sbatch takes only one of the three.
        launcher |= {
            key: value for key, value in _load(f"cluster/{name}").items() if f"hydra.launcher.{key}" not in said
        }
    return Composition(config, frozenset(written), sweep, launcher)


def _apply_users_file(config: DictConfig, name: str, package: str) -> set[str]:
    """Put what a recipe or an own file says above what a packaged option implies, and return its keys."""
    is_users = name.startswith("experiment/") or any((folder / f"{name}.yaml").exists() for folder in _folders()[:-1])
    if not is_users:
        return set()
    content = _load(name)
    entries = (key for entry in content.pop("defaults", []) if isinstance(entry, dict) for key in entry)
    groups = {key.split()[-1].lstrip("/").partition("@")[0] for key in entries if key.startswith("override ")}
    keys = groups | dict(flat(content, f"{package}." if package else "")).keys()
    for key in keys:
        if is_hydras(key):
            _require_used(key, f" in conf/{name}.yaml")
        group, _, field = key.partition(".")
        is_choice = field == "name" and not name.startswith(f"{group}/")
        require(not is_choice, f"conf/{name}.yaml sets {key}: choose under defaults, with `- override /{group}: NAME`")
    for key in reversed(package.split(".") if package else []):
        content = {key: content}
    config.merge_with({key: value for key, value in content.items() if key != "hydra"})
    return keys - {f"{package}.name"}


def _load(name: str) -> dict[str, Any]:
    path = next(path for folder in _folders() if (path := folder / f"{name}.yaml").exists())
    with reading(path, "config file"), _hydra_errors():
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
    require(isinstance(content, dict), f"{path} must hold KEY: VALUE lines, not a list")
    return content


class _Packaged(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("tropbench", f"file://{CONF}")


def quoted(text: object) -> str:
    escaped = str(text).replace("'", "\\'").replace("${", "\\${")
    return f"'{escaped}'"


def _folders() -> list[Path]:
    """A conf folder in the current folder comes first, so that its files win over packaged ones of the same name."""
    own = Path.cwd() / "conf"
    return [own, CONF] if own.is_dir() and own != CONF else [CONF]


def options(group: str) -> list[str]:
    return sorted({path.stem for folder in _folders() for path in (folder / group).glob("*.yaml")})


def _unknown_option(group: str, name: str) -> str:
    return f"unknown choice {group}={name}: choose from {', '.join(options(group))}"


def _require_used(key: str, where: str = "") -> None:
    known = key.lstrip("+").startswith(_USED_OF_HYDRAS)
    require(known, f"unknown key {key}{where}: of Hydra's own, only hydra/launcher is used; out= sets the folder")


def _is_group(command: str, key: str, value: str) -> bool:
    require(not key.endswith(".name"), f"choose with {key.removesuffix('.name')}={value}, not {key}=")
    if not key.isidentifier() or not (CONF / key).is_dir():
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
        raise InputError(f"a config file in {_folders()[0]} is not UTF-8: {error}") from error
    except YAMLError as error:
        raise InputError(f"a config file is not valid YAML: {error}") from error
