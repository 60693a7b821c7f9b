"""Attack results laid out as the tropical paper's Tables 2 and 3, and the tables that go beyond them."""

import math
from collections.abc import Sequence

import numpy as np

from tropbench.report.results import Result
from tropbench.report.tables import DASH, Table, number, percent

_BASES = {"modified_lenet5": "ModifiedLeNet5", "lenet5": "LeNet5"}
_PAPERS_THREAT = ("l2", None, None, "standard")
_USUAL_RADII = {"linf": 0.3, "l2": 1.5, "l1": 10.0}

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
            ours = [percent(metrics["success_rate"]), number(metrics["mean_distance"]), number(_median(result))]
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
        f"Mean {_norm(results)}",
        f"Median {_norm(results)}",
        "Passes",
        "Paper: success, mean",
    ]
    note = f"{_setting(results)} The median counts a failure as ∞, so it compares across rows. Passes are per image."
    return Table("strong", "Tables 2 and 3 with stronger attacks", header, rows, note)


def seeds_table(results: Sequence[Result]) -> Table:
    groups = _by_network(results)
    medians = {network: {r.config["seed"]: _median(r) for r in group} for network, group in groups.items()}
    rows = []
    for (base, top), by_seed in medians.items():
        lowest = min(result.metrics["success_rate"] for result in groups[base, top])
        linear = medians.get((base, "Linear"), {}) if top != "Linear" else {}
        gains = np.array([median - linear[seed] for seed, median in by_seed.items() if seed in linear])
        each, mean = ", ".join(map(number, by_seed.values())), _with_interval(np.array(list(by_seed.values())))
        rows.append([base, top, percent(lowest), each, mean, _with_interval(gains) if len(gains) else DASH])
    header = [
        "Base model",
        "Top",
        "Lowest success",
        f"Median {_norm(results)} by seed",
        "Mean (95% interval)",
        "Over the linear top",
    ]
    note = f"{_setting(results)} Intervals are Student's t over the training seeds; the difference is paired by seed."
    return Table("seeds", f"Tropical against linear tops under gd={_cell(results[0])[2]}", header, rows, note)


def robust_table(results: Sequence[Result]) -> Table:
    cells: dict[tuple[str, str, str], dict[str, dict[int, Result]]] = {}
    for result in results:
        config = result.config
        row = cells.setdefault((config["model"]["name"], config["objective"]["name"], config["norm"]), {})
        row.setdefault(config["top"]["name"], {})[config["seed"]] = result
    rows = []
    for (model, objective, norm), tops in sorted(cells.items(), key=lambda item: item[0][1] != "standard"):
        linear = {seed: _median(result) for seed, result in tops.get("linear", {}).items()}
        for top, by_seed in tops.items():
            metrics = [result.metrics for result in by_seed.values()]
            curves = zip(*(own["robust_accuracy"] for own in metrics), strict=True)
            curve = min(curves, key=lambda at: abs(at[0]["radius"] - _USUAL_RADII[norm]))
            gains = np.array([_median(by_seed[seed]) - linear[seed] for seed in by_seed if seed in linear])
            rows.append(
                [
                    *(model, objective, norm, top),
                    percent(np.mean([own["clean_accuracy"] for own in metrics])),
                    f"{percent(np.mean([at['accuracy'] for at in curve]))} at {curve[0]['radius']:.4g}",
                    ", ".join(number(_median(result)) for result in by_seed.values()),
                    _with_interval(gains) if len(gains) and top != "linear" else DASH,
                    str(sum(any(test["is_sign"] for test in own["hidden_gradients"]) for own in metrics)),
                ]
            )
    header = ["Model", "Training", "Norm", "Top", "Clean accuracy", "Robust accuracy", "Median distance by seed"]
    note = (
        f"{_setting(results)} Accuracies are means over the seeds. The difference is paired by seed, with Student's "
        "95% interval. The last column counts the seeds whose audit shows a sign of hidden gradients."
    )
    title = "Tropical against linear tops, with and without adversarial training"
    return Table("robust", title, [*header, "Over the linear top", "Signs"], rows, note)


def certified_table(results: Sequence[Result]) -> Table:
    rows = []
    for result in results:
        config, at = result.config, result.metrics["certified_accuracy"][0]
        shares = (result.metrics["clean_accuracy"], 1 - at["broken"], at["proved"])
        rows.append(
            [
                *(config["model"]["name"], f"{at['radius']:.4g}", config["top"]["name"]),
                *(percent(share, 2) for share in shares),
                " to ".join(map(percent, at["interval"])),
            ]
        )
    header = ["Model", f"{_norm(results)} radius", "Top", "Clean", "Attacked", "Proved", "95% interval of proved"]
    note = f"{_setting(results)} The true robust accuracy lies between the proved and the attacked one."
    return Table("certified", "Accuracy of tops trained for intervals", header, rows, note)


def _with_interval(values: np.ndarray) -> str:
    from scipy import stats  # Slow to import, and Table 1 should come at once.

    if len(values) < 2 or not np.isfinite(values).all():
        return number(values.mean())
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.3f} ({values.mean() - reach:.3f} to {values.mean() + reach:.3f})"


def _descent_table(name: str, title: str, results: Sequence[Result]) -> Table:
    rows = []
    for network, group in _by_network(results).items():
        by_descent = {result.config["gd"]["name"]: result for result in group}
        rows.append([*network, *_beside_paper(by_descent.get("plain")), *_beside_paper(by_descent.get("altered"))])
    columns = ("{}: success", "(paper)", f"{{}}: mean {_norm(results)}", "(paper)")
    header = ["Base model", "Top", *(column.format(descent) for descent in ("Plain", "Altered") for column in columns)]
    note = f"{_setting(results)} A mean is over the successes, so rows with different success rates do not compare."
    return Table(name, title, header, rows, note)


def _beside_paper(result: Result | None) -> list[str]:
    if not result:
        return [DASH] * 4
    success, mean = _published(result) or (DASH, DASH)
    return [percent(result.metrics["success_rate"]), success, number(result.metrics["mean_distance"], 2), mean]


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
    as_in_paper &= (config["norm"], config["eps"], config["bits"], config["objective"]["name"]) == _PAPERS_THREAT
    return _PUBLISHED.get(_cell(result), ()) if as_in_paper else ()


def _median(result: Result) -> float:
    median = result.metrics["median_distance"]
    return math.inf if median is None else median


def _norm(results: Sequence[Result]) -> str:
    return results[0].config["norm"].upper().replace("INF", "∞")


def _setting(results: Sequence[Result]) -> str:
    first = results[0]
    return f"{first.metrics['images']} images a cell, top.features={first.config['top']['features']}."
