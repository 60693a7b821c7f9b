"""`tropbench reproduce`. The runner has run the recipes' jobs; this lays out their results."""

import shutil
from dataclasses import asdict, dataclass

from tropbench.commands.base import Context, Experiment, Outcome
from tropbench.errors import require
from tropbench.report import paper_tables
from tropbench.report.results import Result
from tropbench.report.tables import Table

_RECIPES = {
    "1": ["table1"],
    "2": ["table2"],
    "3": ["table3"],
    "strong": ["table2", "table3", "strong"],
    "seeds": ["seeds"],
    "robust": ["robust"],
    "certified": ["certified"],
    "detection": ["homology_paper"],
}
_LONGEST_FIRST = ["certified", "homology_paper", "seeds", "robust", "table2", "table3", "strong", "table1"]
"""So that the short jobs are left to keep every core busy at the end. Table 3 reuses Table 2."""
_LAYOUTS = {
    "2": paper_tables.table2,
    "3": paper_tables.table3,
    "strong": paper_tables.strong_table,
    "seeds": paper_tables.seeds_table,
    "robust": paper_tables.robust_table,
    "certified": paper_tables.certified_table,
}


@dataclass(frozen=True)
class Settings(Experiment):
    tables: tuple[int | str, ...] = tuple(_RECIPES)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.tables, "tables must name at least one table")
        for name in self.names():
            require(name in _RECIPES, f"unknown table {name}: choose from {', '.join(_RECIPES)}")

    def names(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.tables)))

    def recipes(self) -> list[str]:
        return sorted({recipe for name in self.names() for recipe in _RECIPES[name]}, key=_LONGEST_FIRST.index)


def run(settings: Settings, context: Context) -> Outcome:
    tables: list[Table] = []
    figures: dict[str, str] = {}
    for name in settings.names():
        parts = [part for part in context.parts if part.folder.partition("/")[0] in _RECIPES[name]]
        results = [part.outcome for part in parts if isinstance(part.outcome, Result)]
        if not results:
            tables.append(Table(f"table_{name}", f"Table {name}", ["Failed"], [[asdict(parts[0].outcome)["cause"]]]))
        elif name in _LAYOUTS:
            tables.append(_LAYOUTS[name](results))
        else:
            tables += results[0].tables
            figures |= results[0].figures
            for file in results[0].figures:
                shutil.copy(context.folder / parts[0].folder / file, context.folder)
    metrics = {part.folder: part.outcome.metrics for part in context.parts if isinstance(part.outcome, Result)}
    return Outcome({"jobs": metrics}, tables, figures)
