import pytest

from tropbench.runner.plan import plan

RECIPE = "defaults:\n  - override /gd: ddn\nkappa: 2  # é\ngd:\n  steps: 7\n"


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(group, content):
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "mine.yaml").write_bytes(content)

    return write


@pytest.mark.parametrize(
    "text",
    [RECIPE, "# @package _global_\n" + RECIPE, "---\n" + RECIPE, "\ufeff" + RECIPE.replace("\n", "\r\n")],
    ids=["bare", "with Hydra's header", "with a document marker", "from Notepad"],
)
def test_a_recipe_gives_the_same_settings_however_it_is_saved(own, text):
    own("experiment", text.encode())
    settings = plan("attack", {"experiment": "mine"}, multirun=False).settings
    assert (settings.kappa, settings.gd.name, settings.gd.steps) == (2, "ddn", 7)


@pytest.mark.parametrize(
    ("group", "content", "cause"),
    [
        ("experiment", b"- kappa: 2", "not a list"),
        ("experiment", b"kappa: [2", "not valid YAML"),
        ("experiment", RECIPE.encode("utf-16"), "not UTF-8"),
        ("gd", "name: ddn  # é".encode("cp1252"), "not UTF-8"),
        ("gd", b"", "unknown method 'mine'"),
        ("gd", b"- name: ddn", "not a list"),
    ],
)
def test_a_config_file_that_cannot_be_read_is_refused(cli, own, group, content, cause):
    own(group, content)
    ran = cli("attack", f"{group}=mine")
    assert ran.refused(cause), ran.stderr
