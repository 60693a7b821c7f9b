import json
import re
import shutil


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
