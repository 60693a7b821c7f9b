"""One table for a sweep: a column per key that varied, with mean and spread over the seeds."""

import math
import statistics
from collections.abc import Sequence

from tropbench.report.results import Failure, Headline, Part, Result
from tropbench.report.tables import DASH, Table, number, percent


def sweep_table(command: str, parts: Sequence[Part]) -> Table:
    keys = [key for key in parts[0].varied if key != "seed"]
    over_seeds = "seed" in parts[0].varied
    groups: dict[tuple[str, ...], list[Part]] = {}
    for part in parts:
        groups.setdefault(tuple(part.varied[key] for key in keys), []).append(part)
    results = [part.outcome for part in parts if isinstance(part.outcome, Result)]
    labels = list(dict.fromkeys(headline.label for result in results for headline in result.headlines))
    any_failed = any(map(_cause, parts))

    rows = []
    for values, group in groups.items():
        finished = [part.outcome for part in group if isinstance(part.outcome, Result)]
        cells = [
            headline_cell([h for result in finished for h in result.headlines if h.label == label]) for label in labels
        ]
        causes = "; ".join(filter(None, map(_cause, group)))
        rows.append([*values, *[str(len(finished))] * over_seeds, *cells, *[causes] * any_failed])
    header = [*keys, *["Seeds"] * over_seeds, *labels, *["Failed"] * any_failed]
    notes = ["Mean ± standard deviation over the seeds."] * over_seeds
    notes += dict.fromkeys(
        f"{DASH}: {part.outcome.cause}." for part in parts if isinstance(part.outcome, Failure) and not _cause(part)
    )
    return Table("sweep", f"Sweep of {command}", header, rows, " ".join(notes))


def _cause(part: Part) -> str:
    if isinstance(part.outcome, Result) or part.outcome.kind == "inapplicable":
        return ""
    return f"job {part.folder}: {part.outcome.cause}"


def headline_cell(headlines: list[Headline]) -> str:
    if not headlines:
        return DASH
    missing = math.inf if headlines[0].may_be_infinite else math.nan
    values = [missing if headline.value is None else headline.value for headline in headlines]
    if len(values) == 1 or not all(map(math.isfinite, values)):
        return _shown(values[0] if len(values) == 1 else sum(values), headlines[0].kind)
    mean, spread = statistics.mean(values), statistics.stdev(values)
    return f"{_shown(mean, headlines[0].kind)} ± {_shown(spread, headlines[0].kind)}"


def _shown(value: float, kind: str) -> str:
    return percent(value, 2) if kind == "share" else number(value, 0 if kind == "count" else 3, significant=True)
