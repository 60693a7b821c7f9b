import pytest


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("attack mps=3", "did you mean msp"),
        ("attack +mps=3", "unknown key mps"),
        ("attack gd.steps=3", "unknown key gd.steps"),
        ("attack gd=fgsm", "choose from altered, ddn, facet, pgd, plain"),
        ("train gd=plain", "no such group"),
        ("attack n=0", "n must be at least 1"),
        ("attack n=1.5", "whole number"),
        ("attack n=", "whole number"),
        ("attack n=1 n=2", "twice"),
        ("attack n=1,2", "add -m"),
        ("attack -m n=5,0", "n must be at least 1"),
        ("attack -m n=range(1,99999999999)", "limited to"),
        ("attack n=[1", "cannot read"),
        ("attack n=${oc.nope:1}", "oc.nope"),
        ("attack 5", "KEY=VALUE"),
        ("attack msp=-1", "msp must be"),
        ("attack kappa=inf", "kappa"),
        ("attack target=cat", "target must be"),
        ("attack gd=altered top=linear", "tropical top"),
        ("attack tau=constant", "tau is for gd=altered"),
        ("attack gd=plain gd.rate=nan", "gd.rate must be positive"),
        ("train train.rate=nan", "train.rate must be positive"),
        ("train train=3", "train must be"),
        ("train top.features=1", "top.features"),
        ("train top=none", "needs a top"),
        ("train device=cuda:99", "not available"),
        ("train device=gpu", "device must be"),
        ("train checkpoint=absent.safetensors", "does not exist"),
        ("train checkpoint=file", "cannot read checkpoint"),
        ("train data=files", "data.path is needed"),
        ("train data=files data.path=absent", "does not exist"),
        ("train model=custom", "model.factory must be"),
        ("train model=custom model.factory=absent:build", "cannot import absent"),
        ("train out=file", "cannot write"),
        ("train out=file/below", "cannot write"),
        ("train out=.", "already used"),
        ("train out=", "must be a path"),
        ("train store=file", "cannot write"),
        ("train resume=true", "needs the out="),
        ("train experiment=table2", "is for attack"),
        ("train hydra/launcher=nope", "nope"),
        ("train hydra.run.dir=x", "out= sets the folder"),
        ("train --cfg all", "only job"),
        ("train --fast", "--fast"),
        ("attack norm=l3", "l2, linf or l1"),
        ("attack norm=linf gd=ddn", "knows only norm=l2"),
        ("attack gd=square", "add eps="),
        ("attack eps=8/0", "eps must be a number"),
        ("attack eps=-1/255", "eps must be positive"),
        ("attack bits=64", "bits must be"),
        ("attack gd=ddn gd.norm=2", "unknown key gd.norm"),
        ("audit eps=1 radii=[1]", "drop one"),
        ("train objective.eps=0.1", "unknown key objective.eps"),
        ("train objective=pgd objective.ramp=2", "objective.ramp must be"),
        ("detect gd=pgd", "detect has none"),
        ("audit radii=[-1]", "radii"),
        ("reproduce --table 9", "unknown table 9"),
        ("reproduce --table 1 msp=3", "unknown key msp"),
        ("report absent", "not a folder"),
        ("report .", "no result.json"),
        ("atack", "atack"),
    ],
)
def test_one_line_names_the_cause_and_nothing_is_written(cli, tmp_path, line, words):
    (tmp_path / "file").write_text("precious")
    ran = cli(*line.split())
    assert ran.refused(words), ran.stderr
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]
    assert (tmp_path / "file").read_text() == "precious"


@pytest.mark.parametrize("name", ["résultats finaux", "2024_01", "a=b,c", "it's ${x}", "~/below home"])
def test_out_is_taken_as_typed(cli, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("bisector", "-m", "dim=3,4", f"out={name}").folder == tmp_path / name.removeprefix("~/")
    assert cli("bisector", f"out={name}").refused("already used")
