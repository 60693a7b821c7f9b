import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tropbench.commands.bisector_law import PAPER_PERCENTAGES
from tropbench.geometry import count_pieces, exact_law


def shows_a_picture(path):
    return np.asarray(Image.open(path).convert("L")).std() > 5


def test_sampling_reports_the_bound_and_both_laws(cli):
    ran = cli("bisector", "--dim", 6, "--trials", 20_000)
    assert ran.metrics["bound"] == 121 and list(ran.metrics["exact"]) == ["113", "115", "121"]
    assert ran.metrics["sampled"] == pytest.approx(ran.metrics["exact"], abs=0.015)
    assert f"{ran.metrics['sampled']['115']:.2%}" in ran.stdout


def test_sampling_imports_nothing_heavy(tmp_path):
    script = "import sys, tropbench.cli; tropbench.cli.main(['bisector']); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Exact" in ran.stdout and not {"torch", "scipy", "matplotlib"} & set(ran.stdout.split())


def test_both_methods_see_the_same_points(cli):
    words = ["bisector", "--dim", 4, "--trials", 3]
    assert cli(*words, "--method", "lp").metrics == cli(*words).metrics


def test_a_sweep_has_a_row_for_each_dim(cli):
    rows = cli("bisector", "-m", "dim=3,4,5").result["tables"][0]["rows"]
    assert [row[:3] for row in rows] == [["3", "5", "5"], ["4", "17", "19"], ["5", "49", "53"]]


def test_table_1_has_our_figures_and_the_papers(cli):
    ran = cli("reproduce", "--table", 1)
    assert all(text in ran.stdout for text in ("Sampled", "Exact", "Paper", "1741: 2.1", "1741: 2.3"))
    assert shows_a_picture(next(ran.folder.rglob("pieces.png")))


@pytest.mark.parametrize("dim", PAPER_PERCENTAGES)
def test_the_papers_shares_are_within_sampling_error_of_the_law(dim):
    law = exact_law(dim)
    assert list(law) == list(PAPER_PERCENTAGES[dim])
    for count, share in law.items():
        assert abs(PAPER_PERCENTAGES[dim][count] / 100 - share) < 3 * (share / 1000) ** 0.5


def test_a_listing_says_why_a_point_is_not_generic(cli):
    ran = cli("bisector", "--point", "0.1,0.2,0", "--method", "lp", "start=[-0.1,0,0]")
    assert (ran.metrics["pieces"], ran.metrics["maximal_pieces"], ran.metrics["generic"]) == (7, 3, False)
    assert "halfway" in ran.stdout
    assert shows_a_picture(ran.folder / "bisector.png") and shows_a_picture(ran.folder / "gradients.png")


def test_each_listed_point_satisfies_its_written_constraints(cli):
    ran = cli("bisector", "--point", "2,-1/3,0.1,3,2", "--origin", "1,1,0,-2,1")
    assert len(ran.metrics["listing"]) == count_pieces([1, Fraction(-4, 3), Fraction(1, 10), 5, 1])
    for piece in ran.metrics["listing"]:
        for text in [piece["equation"], *piece["inequalities"]]:
            left, relation, right = text.rsplit(" ", 2)
            terms = re.findall(r"(- )?(?:(\d)\*)?x(\d)", left)
            value = sum(
                (-1 if minus else 1) * int(factor or 1) * Fraction(piece["point"][int(index)])
                for minus, factor, index in terms
            )
            assert value == Fraction(right) if relation == "=" else value >= Fraction(right)


@pytest.mark.parametrize(
    ("words", "picture"),
    [
        ("--point 0,0,1,3", "bisector.png"),
        ("--point 0,1e-999,1e999,7", "bisector.png"),
        ("descent=true", "descent.png"),
    ],
)
def test_pictures(cli, words, picture):
    assert shows_a_picture(cli("bisector", *words.split()).folder / picture)


def test_a_trained_network_is_measured_from_its_weights(cli, tiny, tmp_path):
    from tropbench.models import load_checkpoint, tropical_distance

    data = [word for word in tiny if word.startswith("data")]
    for top in ("tropical", "linear"):
        cli("train", *data, "train.epochs=1", "train.images=300", f"top={top}", f"store={tmp_path / top}")
    tropical, linear = (next((tmp_path / top).rglob("*.safetensors")) for top in ("tropical", "linear"))

    ran = cli("bisector", f"checkpoint={tropical}", "per_class=5")
    weights = load_checkpoint(tropical).model[-1].weight.detach().double()
    assert len(ran.metrics["pairs"]) == 45 and shows_a_picture(ran.folder / "distances.png")
    for pair in ran.metrics["pairs"]:
        first, second = weights[pair["classes"]]
        assert pair["distance"] == pytest.approx(tropical_distance(first, second).item())
        assert pair["pieces"] == count_pieces(second - first)
    assert [fit["images"] for fit in ran.metrics["fermat_weber"]] == [5] * 10
    # Five small steps of training leave each weight near its initial place, and far from the optimum.
    for fit in ran.metrics["fermat_weber"]:
        assert 0 < fit["optimum"] < fit["trained"] == pytest.approx(fit["initial"], rel=0.02)
    assert cli("bisector", f"checkpoint={linear}").refused("top=tropical")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--dim 1", "dim must be between 2 and 10,000"),
        ("--trials 0", "trials"),
        ("--trials 1000000000000", "trials"),
        ("dims=[3,1]", "dims"),
        ("--method guess", "formula or lp"),
        ("--dim 11 --method lp", "1,000,000"),
        ("--point 1,nan,0", "'nan'"),
        ("--point 1,inf,0", "'inf'"),
        ("--point 1,,0", "finite numbers"),
        ("--point 1/0,2", "'1/0'"),
        ("--point 1e9999999999,0", "exponent"),
        ("--point 5", "at least 2"),
        ("--point 3,4,5 --origin 1,2,3", "equals the origin"),
        ("--point 1,2,0 --origin 1,2", "lengths"),
        ("--point 1,2,0 --dim 6", "3 coordinates"),
        ("--point 0,1e-12,1 --method lp", "gap"),
        (f"--point {','.join(map(str, range(30)))}", "25,000"),
        ("--point 1,2,0 --trials 5", "trials cannot be combined with point"),
        ("--point 1,2,0 start=[1,2]", "start"),
        ("--point 1,2,0 start=[1e300,0,0]", "start"),
        ("--origin 1,2,0", "origin needs point"),
        ("checkpoint=missing", "missing"),
    ],
)
def test_bad_input_gets_one_line(cli, words, cause):
    assert cli("bisector", *words.split()).refused(cause)
