"""tropbench bisector --dim, and Table 1: how many pieces the bisector of a random point has."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from tropbench.commands.base import Context, Outcome
from tropbench.geometry import exact_law, sample_counts, upper_bound
from tropbench.geometry.sampling import Counting
from tropbench.progress import Progress
from tropbench.report.results import Headline
from tropbench.report.tables import DASH, Table, percent

# Table 1 of "Tropical Bisectors and Carlini-Wagner Attacks": in percent. Only ever shown.
PAPER_PERCENTAGES: Mapping[int, Mapping[int, float]] = {
    3: {5: 100},
    4: {17: 47.9, 19: 52.1},
    5: {49: 68, 53: 32},
    6: {113: 32.4, 115: 50, 121: 17.6},
    7: {229: 57, 233: 32.6, 241: 10.4},
    8: {417: 27.6, 419: 44.3, 425: 22.1, 435: 6},
    9: {705: 47.5, 709: 32, 717: 16, 729: 4.5},
    10: {1121: 21, 1123: 39.4, 1129: 24.9, 1139: 10.9, 1153: 3.8},
    11: {1701: 37.6, 1705: 32.7, 1713: 18.8, 1725: 8.6, 1741: 2.3},
}


@dataclass(frozen=True)
class Law:
    """`sampled` and `exact` map a number of pieces to its share."""

    dim: int
    trials: int
    bound: int
    sampled: Mapping[int, float]
    exact: Mapping[int, float]

    @property
    def counts(self) -> list[int]:
        # A count that only the linear programs gave would be a finding, so it gets a row too.
        return sorted({*self.sampled, *self.exact})


def measure(dim: int, trials: int, seed: int, method: Counting, progress: Progress) -> Law:
    tally = sample_counts(dim, trials, seed=seed, method=method, progress=progress)
    sampled = {count: hits / trials for count, hits in tally.items()}
    return Law(dim, trials, upper_bound(dim), sampled, exact_law(dim))


def alone(law: Law) -> Outcome:
    rows = [
        [str(count), _share(law.sampled.get(count, 0)), _share(law.exact.get(count, 0)), str(law.bound)]
        for count in law.counts
    ]
    title = f"Pieces of bis(0, b) for standard normal b with {law.dim} coordinates, {law.trials:,} trials"
    table = Table("law", title, ["Pieces", "Sampled", "Exact", "Bound (Thm. 3.8)"], rows)
    summary = f"The bound of {law.bound} pieces is reached with probability {_share(law.exact[law.bound])}."
    headlines = [
        Headline("Fewest pieces", min(law.exact), "count"),
        Headline("Bound", law.bound, "count"),
        Headline("Sampled mean", _mean(law.sampled)),
        Headline("Exact mean", _mean(law.exact)),
        Headline("Sampled at the bound", law.sampled.get(law.bound, 0.0), "share"),
        Headline("Exact at the bound", law.exact[law.bound], "share"),
    ]
    return Outcome(asdict(law), [table], summary=summary, headlines=headlines)


def side_by_side(laws: Sequence[Law], context: Context) -> Outcome:
    from tropbench.report.bisector_plots import draw_laws

    sampled, exact = {law.dim: law.sampled for law in laws}, {law.dim: law.exact for law in laws}
    draw_laws(context.folder / "pieces.png", sampled, exact)
    return Outcome(
        {"bound": {law.dim: law.bound for law in laws}, "sampled": sampled, "exact": exact},
        [_in_the_papers_layout(laws), _count_by_count(laws)],
        {"pieces.png": "The number of pieces, sampled and exact, and its bound (the paper's Figure 3)"},
    )


def _in_the_papers_layout(laws: Sequence[Law]) -> Table:
    """A column for each d + 1, whose cells read `pieces: percentage`."""
    depth = max(len(law.counts) for law in laws)
    blocks = {
        "Sampled": [[f"{count}: {100 * law.sampled.get(count, 0):.1f}" for count in law.counts] for law in laws],
        "Exact": [[f"{count}: {100 * share:.1f}" for count, share in law.exact.items()] for law in laws],
        "Paper": [
            [f"{count}: {value:.1f}" for count, value in PAPER_PERCENTAGES.get(law.dim, {}).items()] or [DASH]
            for law in laws
        ],
    }
    rows = []
    for label, columns in blocks.items():
        padded = [column + [""] * (depth - len(column)) for column in [[label], *columns]]
        rows += [row for row in zip(*padded, strict=True) if any(row)]
    return Table(
        "table1",
        "Table 1. The percentage of bisectors with X pieces, as X: percentage",
        ["d+1", *(str(law.dim) for law in laws)],
        [*rows, ["Bound", *(str(law.bound) for law in laws)]],
        f"Sampled: {laws[0].trials:,} standard normal points. Exact: by integration. "
        "Paper: as printed there, from 1,000 trials. Bound: Theorem 3.8.",
    )


def _count_by_count(laws: Sequence[Law]) -> Table:
    rows = []
    for law in laws:
        for count in law.counts:
            printed = PAPER_PERCENTAGES.get(law.dim, {}).get(count)
            shares = _share(law.sampled.get(count, 0)), _share(law.exact.get(count, 0))
            rows.append([str(law.dim), str(count), *shares, DASH if printed is None else percent(printed / 100)])
    return Table("shares", "Table 1, one row for each count", ["d+1", "Pieces", "Sampled", "Exact", "Paper"], rows)


def _mean(shares: Mapping[int, float]) -> float:
    # Measured from the smallest count, which may be so large that the shares' rounding errors would show.
    least = min(shares)
    return least + sum((count - least) * share for count, share in shares.items())


def _share(share: float) -> str:
    return f"{100 * share:.2e}%" if 0 < share < 1e-4 else percent(share, 2)
