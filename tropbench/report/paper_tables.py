"""Attack results laid out as the tropical paper's Tables 2 and 3, and the two tables that go beyond them."""

import math
from collections.abc import Sequence

import numpy as np

from tropbench.report.results import Result
from tropbench.report.tables import DASH, Table, number, percent

_BASES = {"modified_lenet5": "ModifiedLeNet5", "lenet5": "LeNet5"}

# Success rate and mean L2 as printed in Tables 2 and 3 of Grindstaff et al., by model, top, descent and starts.
_PUBLISHED = {
    ("modified_lenet5", "linear", "plain", 1): ("97%", "1.63"),
    ("modified_lenet5", "tropical", "plain", 1): ("42%", "1.82"),
    ("modified_lenet5", "tropical", "altered", 1): ("63%", "1.99"),
    ("lenet5", "linear", "plain", 1): ("97%", "2.08"),
    ("lenet5", "tropical", "plain", 1): ("61%", "2.51"),
    ("lenet5", "tropical", "altered", 1): ("72%", "2.28"),
    ("modified_lenet5", "linear", "plain", 10): ("100%", "1.25"),
    ("modified_lenet5", "tropical", "plain", 10): ("59%", "2.05"),
    ("modified_lenet5", "tropical", "altered", 10): ("87%", "1.59"),
    ("lenet5", "linear", "plain", 10): ("100%", "0.94"),
    ("lenet5", "tropical", "plain", 10): ("73%", "1.06"),
    ("lenet5", "tropical", "altered", 10): ("98%", "1.26"),
}


def table2(results: Sequence[Result]) -> Table:
    return _descent_table("table2", "Table 2: plain and altered gradient descent", results)


def table3(results: Sequence[Result]) -> Table:
    return _descent_table("table3", "Table 3: plain and altered gradient descent from multiple starts", results)


def strong_table(results: Sequence[Result]) -> Table:
    rows = []
    for network, group in _by_network(results).items():
        for result in group:
            metrics, (_, _, descent, starts) = result.metrics, _cell(result)
            ours = [percent(metrics["success_rate"]), number(metrics["mean_l2"]), number(_median(result))]
            paper = ", ".join(_published(result)) or DASH
            rows.append(
                [*network, descent, str(starts), *ours, number(metrics["passes"] / metrics["attacked"], 0), paper]
            )
    header = [
        "Base model",
        "Top",
        "Attack",
        "Starts",
        "Success",
        "Mean L2",
        "Median L2",
        "Passes",
        "Paper: success, mean",
    ]
    note = f"{_setting(results)} The median counts a failure as ∞, so it compares across rows. Passes are per image."
    return Table("strong", "Tables 2 and 3 with stronger attacks", header, rows, note)


def seeds_table(results: Sequence[Result]) -> Table:
    from scipy import stats  # Slow to import, and Table 1 should come at once.

    def with_interval(values: np.ndarray) -> str:
        if len(values) < 2 or not np.isfinite(values).all():
            return number(values.mean())
        reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        return f"{values.mean():.3f} ({values.mean() - reach:.3f} to {values.mean() + reach:.3f})"

    groups = _by_network(results)
    medians = {network: {r.config["seed"]: _median(r) for r in group} for network, group in groups.items()}
    rows = []
    for (base, top), by_seed in medians.items():
        lowest = min(result.metrics["success_rate"] for result in groups[base, top])
        linear = medians.get((base, "Linear"), {}) if top != "Linear" else {}
        gains = np.array([median - linear[seed] for seed, median in by_seed.items() if seed in linear])
        each, mean = ", ".join(map(number, by_seed.values())), with_interval(np.array(list(by_seed.values())))
        rows.append([base, top, percent(lowest), each, mean, with_interval(gains) if len(gains) else DASH])
    header = ["Base model", "Top", "Lowest success", "Median L2 by seed", "Mean (95% interval)", "Over the linear top"]
    note = f"{_setting(results)} Intervals are Student's t over the training seeds; the difference is paired by seed."
    return Table("seeds", f"Tropical against linear tops under gd={_cell(results[0])[2]}", header, rows, note)


def _descent_table(name: str, title: str, results: Sequence[Result]) -> Table:
    rows = []
    for network, group in _by_network(results).items():
        by_descent = {result.config["gd"]["name"]: result for result in group}
        rows.append([*network, *_beside_paper(by_descent.get("plain")), *_beside_paper(by_descent.get("altered"))])
    columns = ("{}: success", "(paper)", "{}: mean L2", "(paper)")
    header = ["Base model", "Top", *(column.format(descent) for descent in ("Plain", "Altered") for column in columns)]
    note = f"{_setting(results)} A mean is over the successes, so rows with different success rates do not compare."
    return Table(name, title, header, rows, note)


def _beside_paper(result: Result | None) -> list[str]:
    if not result:
        return [DASH] * 4
    success, mean = _published(result) or (DASH, DASH)
    return [percent(result.metrics["success_rate"]), success, number(result.metrics["mean_l2"], 2), mean]


def _by_network(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        model, top, *_ = _cell(result)
        groups.setdefault((_BASES.get(model, model), top.capitalize()), []).append(result)
    return groups


def _cell(result: Result) -> tuple[str, str, str, int]:
    config = result.config
    return config["model"]["name"], config["top"]["name"], config["gd"]["name"], config["msp"]


def _published(result: Result) -> tuple[str, ...]:
    config = result.config
    as_in_paper = config["data"]["name"] == "mnist" and not config["kappa"] and config["target"] is None
    return _PUBLISHED.get(_cell(result), ()) if as_in_paper else ()


def _median(result: Result) -> float:
    median = result.metrics["median_l2"]
    return math.inf if median is None else median


def _setting(results: Sequence[Result]) -> str:
    first = results[0]
    return f"{first.metrics['images']} images a cell, top.features={first.config['top']['features']}."
