"""Time the bisector command as a whole process, and the closed form against linear programming.

Run it as `python benchmarks/bisector.py`. It takes about 20 seconds.
"""

import statistics
import time

from processes import run_command
from tabulate import tabulate

from tropbench.geometry import exact_law, sample_counts
from tropbench.geometry.sampling import Counting

REPEATS = {
    "bisector --dim 6 --trials 1000": 5,
    "reproduce --table 1": 3,
    "bisector --dim 11 --trials 10000000": 1,
    "bisector --dim 1000": 1,
}


def seconds_per_trial(method: Counting, trials: int) -> float:
    sample_counts(2, 1, method=method)  # Imports are not part of a trial.
    start = time.perf_counter()
    sample_counts(6, trials, method=method)
    return (time.perf_counter() - start) / trials


def main() -> None:
    rows = []
    for arguments, repeats in REPEATS.items():
        seconds, memory = zip(*(run_command(*arguments.split()) for _ in range(repeats)), strict=True)
        rows.append([f"tropbench {arguments}", f"{statistics.median(seconds):.2f} s", f"{max(memory):.0f} MB"])
    law = exact_law(1000)
    print(tabulate(rows, ["Command", "Time", "Peak memory"], tablefmt="github"))
    print(f"\nAt dim 1000, the exact law sums to 1 within {abs(sum(law.values()) - 1):.0e}.")

    formula, lp = seconds_per_trial("formula", 1_000_000), seconds_per_trial("lp", 3)
    print(f"One trial at dim 6: formula {1e9 * formula:.0f} ns, lp {lp:.2f} s, a ratio of {lp / formula:,.0f}.")


if __name__ == "__main__":
    main()
