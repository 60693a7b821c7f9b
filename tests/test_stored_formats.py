"""Files written by the first release must always open. The detector's are tested with the detectors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tropbench.data import Mnist
from tropbench.models import load_checkpoint
from tropbench.report.results import load_result
from tropbench.report.tables import as_markdown

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"


def test_a_checkpoint_gives_the_logits_that_it_gave():
    checkpoint = load_checkpoint(FORMAT_1 / "checkpoint.safetensors")
    expected = torch.tensor(json.loads((FORMAT_1 / "checkpoint_logits.json").read_text()))
    torch.testing.assert_close(checkpoint.model(Mnist().load().test.images(slice(2))), expected, rtol=0, atol=1e-4)
    assert (checkpoint.blueprint.top.features, checkpoint.blueprint.train.images, len(checkpoint.history)) == (
        10,
        3000,
        2,
    )


def test_a_run_folder_opens_whole(cli, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    result, saved = load_result(folder), np.load(folder / "adversarial.npz")
    l2 = np.linalg.norm((saved["images"] - saved["originals"]).reshape(2, -1), axis=1)
    assert result.metrics["mean_l2"] == pytest.approx(l2.mean()) and result.config["top"]["features"] == 10
    assert as_markdown(result.tables[0]) == (folder / "table.md").read_text("utf-8")
    model = load_checkpoint(FORMAT_1 / "checkpoint.safetensors").model
    assert (model(torch.from_numpy(saved["images"])).argmax(1).numpy() != saved["labels"]).all()
    assert cli("report", folder).status == 0
    page = (folder / "report.html").read_text("utf-8")
    assert "100.0% (2/2)" in page and "data:image/png" in page


@pytest.mark.parametrize(("stored", "words"), [({"format": 2}, "upgrade tropbench"), ({}, "no format number")])
def test_a_newer_or_foreign_file_gets_a_clear_message(cli, tmp_path, stored, words):
    (tmp_path / "result.json").write_text(json.dumps(stored))
    safetensors.torch.save_file({}, tmp_path / "model.safetensors", {"tropbench": json.dumps(stored)})
    assert cli("report", ".").refused(words)
    assert cli("attack", "checkpoint=model.safetensors").refused(words)
