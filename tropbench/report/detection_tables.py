"""The tables of `tropbench detect`, from its metrics."""

from collections.abc import Mapping
from typing import Any

from tropbench.report.tables import Table, number, percent

Metrics = Mapping[str, Any]

# Gebhart and Schrater, by κ: the accuracy that the first author's notebooks print, and the paper's mean L2.
_PUBLISHED_ACCURACY = {
    0: {"max_node": 0.864, "average_node": 0.885, "edge_count": 0.969, "edge_weight": 0.914},
    20: {"max_node": 0.854, "average_node": 0.938, "edge_count": 0.984, "edge_weight": 0.950},
}
_PUBLISHED_L2 = {0: 1.83, 20: 3.54}
SET_NAMES = {
    "clean": "clean",
    "attack": "attacks",
    "rounded": "attacks at 8 bits",
    "ink": "ink-only attacks",
    "noise": "harmless noise",
}


def detection_tables(metrics: Metrics, subject: str, with_published: bool) -> list[Table]:
    if "by_attack" in metrics:
        tables = [_caught(metrics, subject), _everyday_sets(metrics)]
    else:
        tables = [_detection(metrics, subject, with_published), _controls(metrics), _sets(metrics, with_published)]
    return [*tables, _evasion(metrics["evasion"])] if "evasion" in metrics else tables


def _caught(metrics: Metrics, subject: str) -> Table:
    attacks, noises = ([each for each in metrics["by_attack"] if each["kind"] == kind] for kind in ("attack", "noise"))
    header = [*(each["name"] for each in attacks), "Mean", "Worst", *(each["name"] for each in noises), "Clean"]
    rows = []
    for name, pooled in metrics["rules"].items():
        caught, flagged = ([each["rules"][name]["flagged"] for each in sets] for sets in (attacks, noises))
        shares = [*caught, pooled["mean_caught"], pooled["worst_caught"], *flagged, pooled["false_positive_rate"]]
        rows.append([name, *(percent(share, 0) for share in shares[:-1]), percent(shares[-1])])
    note = (
        f"The share flagged: of the successful attacks, of noisy images whose prediction stayed, and of "
        f"{metrics['clean']['test']} clean ones. Thresholds aim at {percent(metrics['false_positive_rate'])} false "
        "positives, but the homology paper's four rules set their own."
    )
    return Table("detection", f"Detection of {subject}", ["Detector", *header], rows, note)


def _everyday_sets(metrics: Metrics) -> Table:
    rows = [
        [each["name"], f"{each['count']}/{each['tried']}", number(each["mean_l2"])] for each in metrics["by_attack"]
    ]
    note = "All are rounded to 8 bits. An attack counts if it fools the model, and noise if the prediction stays."
    return Table("detection_sets", "Distortion", ["Images", "Counted", "Mean L2"], rows, note)


def _detection(metrics: Metrics, subject: str, with_published: bool) -> Table:
    header = ["Detector", "κ", "Accuracy", "F1", "AUC", "False positives", "Caught"]
    rows = []
    for level in metrics["by_kappa"]:
        for name, found in level["attack"]["rules"].items():
            row = [name, f"{level['kappa']:g}", percent(found["accuracy"]), number(found["f1"]), number(found["auc"])]
            row += [percent(found["false_positive_rate"]), percent(found["flagged"])]
            rows.append(row + [percent(_PUBLISHED_ACCURACY.get(level["kappa"], {}).get(name))] * with_published)
    clean = metrics["clean"]
    note = (
        f"Fitted on {clean['fit']} clean images, with thresholds from {clean['threshold']} others, and tested on "
        f"{clean['test']} more. Only successful attacks count as positives."
    )
    if with_published:
        note += " Published: what the notebooks of the homology paper's first author print, for their own network."
    return Table("detection", f"Detection of {subject}", header + ["Published accuracy"] * with_published, rows, note)


def _controls(metrics: Metrics) -> Table:
    header = ["Detector", "κ", "Noise flagged", "Noise AUC", "8-bit caught", "8-bit AUC", "Ink caught", "Ink AUC"]
    rows = []
    for level in metrics["by_kappa"]:
        for name in metrics["rules"]:
            found = (level[kind]["rules"][name] for kind in ("noise", "rounded", "ink"))
            cells = [cell for each in found for cell in (percent(each["flagged"]), number(each["auc"]))]
            rows.append([name, f"{level['kappa']:g}", *cells])
    note = (
        "At the same thresholds. The noise is as large as the attacks and changes no prediction, so it should pass, "
        "with an AUC near 0.5. Ink-only attacks leave black pixels alone."
    )
    return Table("detection_controls", "Controls", header, rows, note)


def _sets(metrics: Metrics, with_published: bool) -> Table:
    rows = []
    for level in metrics["by_kappa"]:
        for kind in ("attack", "rounded", "ink", "noise"):
            found = level[kind]
            row = [
                SET_NAMES[kind],
                f"{level['kappa']:g}",
                f"{found['count']}/{found['tried']}",
                number(found["mean_l2"]),
            ]
            published = _PUBLISHED_L2.get(level["kappa"]) if kind == "attack" else None
            rows.append(row + [number(published, 2)] * with_published)
    header = ["Images", "κ", "Counted", "Mean L2"] + ["Paper's mean L2"] * with_published
    note = "An attack counts if it reaches its target class, and noise if the prediction stays."
    return Table("detection_sets", "Distortion", header, rows, note)


def _evasion(evasion: Metrics) -> Table:
    header = ["Attacker", *(f"L2 ≤ {radius:g}" for radius in evasion["radii"]), "Median L2"]
    labels = {"fools": "fools the network", "evades": f"also passes {evasion['detector']}"}
    rows = [
        [label, *(percent(share, 0) for share in evasion[key]["shares"]), number(evasion[key]["median_l2"])]
        for key, label in labels.items()
    ]
    note = (
        f"The share of {evasion['images']} images for which some wrong class was reached, by the attacks above or by a "
        f"search that asks for {evasion['queries']} scores an image. A stronger search can only raise these shares."
    )
    return Table("detection_evasion", "An attacker who knows the detector", header, rows, note)
