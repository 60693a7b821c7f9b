"""A table of text, and its Markdown, CSV and LaTeX files."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from tropbench.files import write_atomically

DASH = "–"

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "}
    | {
        DASH: "--",
        "−": "$-$",
        "∞": r"$\infty$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
    }
    | {
        letter: rf"{{\fontencoding{{T1}}\selectfont {letter}}}" for letter in '«»ÐðÞþ"'
    }  # The default encoding lacks them.
    | {"κ": r"$\kappa$", "τ": r"$\tau$", "λ": r"$\lambda$", "ρ": r"$\rho$"}
)
_BEYOND_PDFLATEX = re.compile("[^\x20-\x7e\xa1-\xff]")


@dataclass(frozen=True)
class Table:
    """`name` is the stem of the table's own files when a run has several."""

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def number(value: float | None, digits: int = 3, significant: bool = False) -> str:
    """With `significant`, a small value gets as many more digits as it has leading zeros."""
    if value is None or math.isnan(value):
        return DASH
    if significant and 0 < abs(value) < 0.1:
        digits -= math.floor(math.log10(abs(value))) + 1
    return "∞" if value == math.inf else f"{value:.{digits}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return DASH if share is None or math.isnan(share) else f"{100 * share:.{digits}f}%"


def write_tables(folder: Path, tables: Sequence[Table]) -> None:
    """table.md and table.tex hold every table, table.csv the first. Each of several also has its own files."""
    own_files = {table.name: [table] for table in tables} if len(tables) > 1 else {}
    for stem, chosen in (own_files | {"table": list(tables)}).items():
        write_atomically(folder / f"{stem}.md", "\n".join(map(as_markdown, chosen)))
        write_atomically(folder / f"{stem}.tex", "\n".join(map(as_latex, chosen)))
        write_csv(folder / f"{stem}.csv", chosen[0].header, chosen[0].rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_inert_in_spreadsheets(cell) for cell in row] for row in [header, *rows])
    write_atomically(path, text.getvalue())


def as_markdown(table: Table) -> str:
    header, *rows = ([_escape_markdown(cell) for cell in row] for row in [table.header, *table.rows])
    grid = tabulate(rows, header, tablefmt="github", disable_numparse=True)
    return f"**{_escape_markdown(table.title)}**\n\n{grid}\n\n{_escape_markdown(table.note)}".rstrip() + "\n"


def as_latex(table: Table) -> str:
    """A float that needs no package."""
    header, *rows = ([_escape_latex(cell) for cell in row] for row in [table.header, *table.rows])
    grid = tabulate(rows, header, tablefmt="latex_raw", disable_numparse=True)
    caption = _escape_latex(f"{table.title}. {table.note}".strip())
    return f"\\begin{{table}}[htbp]\n\\centering\\small\n{grid}\n\\caption{{{caption}}}\n\\end{{table}}\n"


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and names such as wide_cnn stay readable.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("\n", " "))


def _escape_latex(text: str) -> str:
    return _BEYOND_PDFLATEX.sub(lambda match: f"(U+{ord(match[0]):04X})", text.translate(_LATEX))


def _inert_in_spreadsheets(cell: object) -> object:
    is_formula = isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?!([\d.,/ %()±eE+-]|to )*$)", cell)
    return f"'{cell}" if is_formula else cell
