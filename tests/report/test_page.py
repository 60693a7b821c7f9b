import json
import re
import shutil

from tropbench.report import load_rows


def page_of(cli, folder):
    assert cli("report", folder).status == 0
    return (folder / "report.html").read_text(encoding="utf-8")


def test_a_sweeps_page_holds_everything_and_needs_only_the_folder(cli, tiny, tmp_path):
    ran = cli("attack", "-m", *tiny, "gd=ddn", "gd.steps=5", "n=2", "kappa=0,100")
    page = page_of(cli, shutil.move(ran.folder, tmp_path / "moved"))
    assert [link[:22] for link in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/png;base64,"]
    for words in ("tropbench attack -m", "Sweep of attack", "out of reach", "gamma", "torch 2."):
        assert words in page


def test_text_stays_text_and_no_file_from_outside_gets_in(cli, tmp_path):
    folder = cli("bisector", "out=<script>").folder
    assert "<script>" not in page_of(cli, folder)
    (tmp_path / "private.png").write_text("secret")
    result = json.loads((folder / "result.json").read_text())
    (folder / "result.json").write_text(json.dumps(result | {"figures": {"../private.png": ""}}))
    assert cli("report", folder).refused("outside")


def test_a_folder_of_runs_is_listed_and_named_by_what_differs(cli, tmp_path):
    for words in (["dim=3"], ["dim=4"], ["-m", "dim=5,6", "trials=7"]):
        cli("bisector", *words)
    assert cli("bisector", "dim=0").status == 2 and len(list((tmp_path / "outputs" / "bisector").iterdir())) == 3
    listed = cli("report", "outputs").stdout
    assert all(words in listed for words in ("dim=3", "dim=4", "-m dim=5,6 trials=7", "2 jobs"))
    names = re.findall(r"<summary><b>(.*?)</b>", (tmp_path / "outputs" / "report.html").read_text("utf-8"))
    assert names == [f"bisector {words}" for words in ("dim=3", "dim=4", "-m dim=5,6 trials=7", "dim=5", "dim=6")]
    assert [(row["dim"], row["bound"]) for row in load_rows("outputs")[:2]] == [(3, 5), (4, 19)]


def test_a_refused_run_leaves_no_folder(cli, tmp_path):
    assert cli("attack", "data=files", "data.path=missing").status == 2 and not list(tmp_path.iterdir())
