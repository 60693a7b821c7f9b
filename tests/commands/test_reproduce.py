import csv
from itertools import islice

import pytest

from tropbench.attacks import Ddn, Plain, Secant, Square


def table(ran, name):
    with (ran.folder / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


@pytest.fixture
def small(tmp_path_factory):
    store = tmp_path_factory.getbasetemp() / "reproduce"
    return ["n=2", "train.images=400", "train.epochs=1", f"store={store}"]


def test_tables_2_and_3_have_the_papers_layout_and_figures_beside_ours(cli, small):
    words = ["reproduce", "--table", 2, "--table", 3, *small, "gd.rounds=1", "gd.c=10", "gd.steps=3"]
    ran = cli(*words)
    rows = table(ran, "table2")
    assert [row[:2] for row in rows] == [
        [base, top] for base in ("ModifiedLeNet5", "LeNet5") for top in ("Linear", "Tropical")
    ]
    assert rows[0][6:] == ["–"] * 4 and rows[1][3::2] == ["42%", "1.82", "63%", "1.99"]
    assert table(ran, "table3")[3][3::2] == ["73%", "1.06", "98%", "1.26"]
    assert rows[3][6] == f"{ran.metrics['jobs']['table2/7']['success_rate']:.1%}"
    # Table 2's searches are Table 3's first starts.
    assert ran.metrics["jobs"]["table3/7"]["reused"] == 0.1


def test_the_seeds_table_pairs_the_tops_by_seed(cli, small):
    ran = cli("reproduce", "--table", "seeds", *small, "model=lenet5", "gd.effort=0.05")
    medians = [job["median_l2"] for job in ran.metrics["jobs"].values()]
    linear, tropical = table(ran, "table")
    assert linear[3] == ", ".join(f"{median:.3f}" for median in medians[::2])
    assert tropical[5].startswith(f"{(sum(medians[1::2]) - sum(medians[::2])) / 3:.3f} (")


def test_the_strong_table_extends_both(cli, small, monkeypatch):
    # One command line cannot shorten four different methods, since each has its own keys.
    for method in (Plain, Ddn):
        monkeypatch.setattr(method, "search", lambda *args, whole=method.search: islice(whole(*args), 3))
    rows = table(cli("reproduce", "--table", "strong", *small, "model=lenet5", "top=tropical"), "table")
    attacks = [("plain", "1"), ("altered", "1"), ("plain", "10"), ("altered", "10"), ("ddn", "1"), ("facet", "1")]
    assert [tuple(row[2:4]) for row in rows] == attacks
    assert [row[-1] for row in rows[3:]] == ["98%, 1.26", "–", "–"]


def test_the_robust_table_pairs_the_tops_by_seed(cli, small, monkeypatch):
    for method in (Secant, Square):
        monkeypatch.setattr(method, "search", lambda *args, whole=method.search: islice(whole(*args), 3))
    ran = cli(
        "reproduce",
        "--table",
        "robust",
        "train.images=1000",
        *small[2:],
        "n=6",
        "norm=linf",
        "objective=pgd",
        "objective.steps=1",
        "objective.eps=0.01",
        "twin=false",
        "effort=0.05",
    )
    medians = [job["median_distance"] for job in ran.metrics["jobs"].values()]
    linear, tropical = table(ran, "table")
    assert (linear[1:4], linear[6]) == (["pgd", "linf", "linear"], ", ".join(f"{each:.3f}" for each in medians[::2]))
    assert tropical[7].startswith(f"{(sum(medians[1::2]) - sum(medians[::2])) / 3:.3f} (")
