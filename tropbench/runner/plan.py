"""From a command line to a tree of jobs, all checked before any of them runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tropbench.commands import reproduce
from tropbench.commands.base import Experiment
from tropbench.errors import Inapplicable, require
from tropbench.runner.compose import command_module, composed_groups, read_recipe, settings_for
from tropbench.runner.overrides import expand
from tropbench.settings import as_dict

_WHERE_TO_WRITE = ("out", "resume")


@dataclass(frozen=True)
class Job:
    command: str
    settings: Experiment
    """A sweep has only the settings that say where to write."""
    folder: str = ""
    """Relative to the folder of the job that this one is a part of."""
    varied: Mapping[str, str] = field(default_factory=dict)
    parts: tuple["Job", ...] = ()
    inapplicable: str = ""

    @property
    def is_sweep(self) -> bool:
        return type(self.settings) is Experiment

    @property
    def only_gathers(self) -> bool:
        return self.is_sweep or self.command == "reproduce"

    def config(self) -> dict[str, Any]:
        """What determines the result."""
        if self.is_sweep:
            return {"jobs": {part.folder: part.config() for part in self.parts}}
        own = {key: value for key, value in as_dict(self.settings).items() if key not in _WHERE_TO_WRITE}
        return own | ({"jobs": {part.folder: part.config() for part in self.parts}} if self.only_gathers else {})

    def walk(self, above: str = "") -> Iterator[tuple[str, "Job"]]:
        """Every job with its path in the run folder, parts before their whole."""
        path = f"{above}/{self.folder}".strip("/")
        for part in self.parts:
            yield from part.walk(path)
        yield path, self


def plan(command: str, overrides: Mapping[str, str], multirun: bool) -> Job:
    composed_groups.cache_clear()  # The files may have changed since the last command of this process.
    jobs = _jobs(command, overrides, multirun)
    if all(job.inapplicable for job in jobs):
        raise Inapplicable(jobs[0].inapplicable)
    if len(jobs) == 1 and not multirun:
        return replace(jobs[0], folder="")
    return Job(command, Experiment(out=jobs[0].settings.out, resume=jobs[0].settings.resume), parts=tuple(jobs))


def _jobs(command: str, overrides: Mapping[str, str], multirun: bool) -> list[Job]:
    expanded = expand(overrides, multirun)
    given: list[str] = []
    if "experiment" in overrides and "experiment" not in expanded[0][1]:
        recipe = read_recipe(overrides["experiment"])
        require(
            recipe.command in ("", command),
            f"experiment={overrides['experiment']} is for {recipe.command}, not {command}",
        )
        expanded, given = expand(recipe.sweep | dict(overrides), multirun=multirun or bool(recipe.sweep)), recipe.keys
    return [
        replace(_job(command, own, [*own, *given]), folder=str(number), varied=varied)
        for number, (own, varied) in enumerate(expanded)
    ]


def _job(command: str, overrides: Mapping[str, str], given: list[str]) -> Job:
    if command == "reproduce":
        return _reproduction(overrides)
    settings = settings_for(command, overrides)
    try:
        settings = settings.resolved(given)
    except Inapplicable as error:
        return Job(command, settings, inapplicable=str(error))
    shards = (Job(command, shard, f"shards/{number}") for number, shard in enumerate(settings.divided()))
    return Job(command, settings, parts=tuple(shards))


def _reproduction(overrides: Mapping[str, str]) -> Job:
    """Each recipe's jobs get those of the user's keys that their command has."""
    own_keys = _keys("reproduce")
    settings = settings_for("reproduce", {key: value for key, value in overrides.items() if key in own_keys})
    assert isinstance(settings, reproduce.Settings)
    commands = {name: read_recipe(name).command for name in settings.recipes()}
    # Where to keep checkpoints and what to compute on may be said of any table, even one that needs neither.
    known = own_keys.union(("store", "device"), *map(_keys, commands.values()))
    require("checkpoint" not in overrides, "checkpoint= is not for reproduce, whose tables span several models")
    for key in overrides:
        require(key.partition(".")[0] in known, f"unknown key {key}: none of these tables' commands has it")
    parts = []
    for name, command in commands.items():
        passed = {key: value for key, value in overrides.items() if key.partition(".")[0] in _keys(command)}
        jobs = _jobs(command, passed | {"experiment": name}, multirun=False)
        parts += [replace(job, folder=f"{name}/{job.folder}") for job in jobs]
    return Job("reproduce", settings, parts=tuple(parts))


def _keys(command: str) -> set[str]:
    return {field.name for field in fields(command_module(command).Settings)}
