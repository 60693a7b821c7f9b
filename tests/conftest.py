import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from tropbench.cli import main
from tropbench.runner import compose

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

COMPOSE, COMPOSE_ONCE = compose.composed, functools.cache(compose.composed)


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    folder: Path | None

    @property
    def result(self):
        assert self.folder, self.stderr
        return json.loads((self.folder / "result.json").read_text(), parse_constant=pytest.fail)

    @property
    def metrics(self):
        return self.result["metrics"]

    def refused(self, *words):
        """Whether this ended as bad input should: status 2 and one line, which holds these words."""
        return self.status == 2 and self.stderr.count("\n") == 1 and all(word in self.stderr for word in words)


@pytest.fixture(autouse=True)
def packaged_configs_are_composed_once(monkeypatch):
    """Composing them anew for each command line would take a tenth of the tests' time."""
    monkeypatch.setattr(
        compose, "composed", lambda *words: (COMPOSE if Path("conf").exists() else COMPOSE_ONCE)(*words)
    )


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, from an empty folder: cli("attack", "n=5")."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        stdout, stderr = capsys.readouterr()
        _, found, folder = stdout.rpartition("Results: ")
        return Ran(status, stdout, stderr, Path(folder.rstrip("\n")) if found else None)

    return run


@pytest.fixture(scope="session")
def small_mnist(tmp_path_factory):
    """An .npz of 2,000 training and 600 test digits."""
    from tropbench.data import Mnist

    mnist, path = Mnist().load(), tmp_path_factory.mktemp("data") / "small.npz"
    splits = {"train": mnist.train.subset(slice(2000)), "test": mnist.test.subset(slice(600))}
    arrays = {f"x_{name}": split.pixels[:, 0] for name, split in splits.items()}
    np.savez(path, **arrays, **{f"y_{name}": split.labels for name, split in splits.items()})
    return path


@pytest.fixture(scope="session")
def tiny(small_mnist, tmp_path_factory):
    """Overrides for a model that trains in a second, in a store that the tests share: cli("attack", *tiny)."""
    store = tmp_path_factory.mktemp("store")
    return ["data=files", f"data.path={small_mnist}", "train.epochs=3", "train.shift=0", f"store={store}"]
