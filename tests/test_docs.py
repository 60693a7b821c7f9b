"""Runs the manual's `sh` and `python` blocks, page by page, with every job shrunk to a tiny size."""

import re
import shlex
import sys
from itertools import islice
from pathlib import Path

import pytest

from tropbench.attacks import Ddn, Facet, Pgd, Plain, Secant, Square
from tropbench.detectors import base
from tropbench.detectors.denoiser import train_denoiser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)

SMALL_MODEL = ["train.epochs=1", "train.images=1000", "top.features=64"]
SMALL_DETECTION = [
    "n=1",
    "detector=denoising",
    "clean.fit=100",
    "clean.threshold=200",
    "clean.test=10",
    "evasion.queries=0",
]
SMALL = {
    "train": SMALL_MODEL,
    "attack": [*SMALL_MODEL, "n=2"],
    "audit": [*SMALL_MODEL, "n=2"],
    "certify": [*SMALL_MODEL, "n=1"],
    "reproduce": [*SMALL_MODEL, "n=1", "model=lenet5"],
    "detect": [*SMALL_MODEL, *SMALL_DETECTION],
}


def shrunk(words, data_and_store):
    command, given = words[0], {word.partition("=")[0] for word in words}
    if command not in SMALL or words[1:] == ["--table", "1"]:
        return words
    extra = [*SMALL[command], *data_and_store]
    if "model=custom" in words and "top" not in given:
        extra.remove("top.features=64")
    if "images" in given:
        extra.remove("evasion.queries=0")
    if "fitted" in given:
        extra = [word for word in extra if not word.startswith(("clean.", "detector="))]
    return words + [word for word in extra if word.partition("=")[0] not in given]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_run(page, cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for method in (Facet, Ddn, Plain, Pgd, Square, Secant):
        monkeypatch.setattr(method, "search", lambda *args, whole=method.search: islice(whole(*args), 12))
    monkeypatch.setattr(base, "train_denoiser", lambda images, steps, **more: train_denoiser(images, 2, **more))
    data_and_store, names = [word for word in tiny if word.startswith(("data", "store"))], {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            (tmp_path / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                program, *words = shlex.split(line, comments=True)
                ran = cli(*shrunk(words, data_and_store))
                assert program == "tropbench" and ran.status == 0, f"{line}\n{ran.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link
