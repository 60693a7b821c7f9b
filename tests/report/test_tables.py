import csv
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from tropbench.report.tables import Table, as_latex, as_markdown, write_tables

AWKWARD = ["a|b", "<b>x</b>", "*x* _y_ wide_cnn", "[1]", r"\input{x} 5% $&#^~", "=1+1", "-0.5", "été κ ∞ – 日本"]
TABLE = Table("awkward", "100% & more", ["name", "n"], [[text, "1"] for text in AWKWARD], "a_b")


def test_text_stays_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable("table").parse(as_markdown(TABLE))
    cells = [token.children for before, token in zip(tokens, tokens[1:], strict=False) if before.type == "td_open"]  # noqa: RUF007
    assert [[(child.type, child.content) for child in cell] for cell in cells[::2]] == [
        [("text", text)] for text in AWKWARD
    ]


def test_a_spreadsheet_finds_numbers_but_no_formula(tmp_path):
    write_tables(tmp_path, [TABLE])
    with (tmp_path / "table.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [text.replace("=1", "'=1") for text in AWKWARD]


def test_latex_commands_are_escaped():
    assert r"\textbackslash{}input\{x\} 5\% \$\&\#" in as_latex(TABLE)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    write_tables(tmp_path, [TABLE])
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    assert (tmp_path / "paper.pdf").exists()
