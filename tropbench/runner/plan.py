"""From a command line to a tree of jobs, all checked before any of them runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tropbench.commands import reproduce
from tropbench.commands.base import Experiment
from tropbench.errors import Inapplicable, require
from tropbench.runner.compose import command_module, composed, composition, recipe_command, settings_for
from tropbench.runner.overrides import MAX_JOBS, expand, is_hydras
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
    parts: tuple[Job, ...] = ()
    inapplicable: str = ""
    launcher: Mapping[str, Any] = field(default_factory=dict)
    """Hydra's config of the launcher that the command line or a recipe chose."""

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

    def walk(self, above: str = "") -> Iterator[tuple[str, Job]]:
        """Every job with its path in the run folder, parts before their whole."""
        path = f"{above}/{self.folder}".strip("/")
        for part in self.parts:
            yield from part.walk(path)
        yield path, self


def plan(command: str, overrides: Mapping[str, str], multirun: bool) -> Job:
    composed.cache_clear()  # The files may have changed since the last command of this process.
    jobs = _jobs(command, overrides, multirun)
    if all(job.inapplicable for job in jobs):
        raise Inapplicable(jobs[0].inapplicable)
    if len(jobs) == 1 and not multirun:
        return replace(jobs[0], folder="")
    where = {Experiment(out=job.settings.out, resume=job.settings.resume) for job in jobs}
    require(len(where) == 1, "the jobs of a sweep must share their out and resume")
    return Job(command, where.pop(), parts=tuple(jobs), launcher=_shared_launcher(jobs))


def _shared_launcher(jobs: Sequence[Job]) -> Mapping[str, Any]:
    require(all(job.launcher == jobs[0].launcher for job in jobs), "the jobs of a run must share their hydra/launcher")
    return jobs[0].launcher


def _jobs(command: str, overrides: Mapping[str, str], multirun: bool) -> list[Job]:
    """The command line's sweep, and within each of its jobs the sweep of that job's recipe."""
    expanded: list[tuple[dict[str, str], dict[str, str]]] = []
    for chosen, varied in expand(overrides, multirun):
        if name := chosen.get("experiment"):
            meant = recipe_command(name)
            require(meant in ("", command), f"experiment={name} is for {meant}, not {command}")
        recipes = {} if command == "reproduce" else composition(command, chosen).sweep
        sweep = {key: value for key, value in recipes.items() if key not in chosen}
        expanded += [(more | chosen, varied | more_varied) for more, more_varied in expand(sweep, multirun=True)]
        require(len(expanded) <= MAX_JOBS, f"a sweep is limited to {MAX_JOBS:,} jobs")
    keys = dict.fromkeys(key for _, varied in expanded for key in varied)
    return [
        replace(_job(command, own), folder=str(number), varied={key: own.get(key, "") for key in keys})
        for number, (own, _) in enumerate(expanded)
    ]


def _job(command: str, overrides: Mapping[str, str]) -> Job:
    if command == "reproduce":
        return _reproduction(overrides)
    settings, files = settings_for(command, overrides), composition(command, overrides)
    try:
        settings = settings.resolved([*overrides, *sorted(files.written)])
    except Inapplicable as error:
        return Job(command, settings, inapplicable=str(error), launcher=files.launcher)
    shards = (Job(command, shard, f"shards/{number}") for number, shard in enumerate(settings.divided()))
    return Job(command, settings, parts=tuple(shards), launcher=files.launcher)


def _reproduction(overrides: Mapping[str, str]) -> Job:
    """Each recipe's jobs get those of the user's keys that their command has."""
    own_keys = _keys("reproduce")
    settings = settings_for("reproduce", {key: value for key, value in overrides.items() if key in own_keys})
    assert isinstance(settings, reproduce.Settings)
    commands = {name: recipe_command(name) for name in settings.recipes()}
    # Where to keep checkpoints and what to compute on may be said of any table, even one that needs neither.
    known = own_keys.union(("store", "device"), *map(_keys, commands.values()))
    require("checkpoint" not in overrides, "checkpoint= is not for reproduce, whose tables span several models")
    for key in overrides:
        is_known = is_hydras(key) or key.partition(".")[0] in known
        require(is_known, f"unknown key {key}: none of these tables' commands has it")
    parts = []
    for name, command in commands.items():
        keys = _keys(command)
        passed = {key: value for key, value in overrides.items() if is_hydras(key) or key.partition(".")[0] in keys}
        jobs = _jobs(command, passed | {"experiment": name}, multirun=False)
        parts += [replace(job, folder=f"{name}/{job.folder}") for job in jobs]
    written = composition("reproduce", {}).written - own_keys
    require(not written, f"conf/reproduce.yaml cannot set {min(written, default='')}: put it in the tables' recipes")
    return Job("reproduce", settings, parts=tuple(parts), launcher=_shared_launcher(parts))


def _keys(command: str) -> set[str]:
    return {field.name for field in fields(command_module(command).Settings)}
