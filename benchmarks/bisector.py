"""Time the bisector command as a whole process, and the closed form against linear programming.

Run it as `python benchmarks/bisector.py`. It takes about 20 seconds.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from tropbench.geometry import sample_counts
from tropbench.geometry.sampling import Method

TROPBENCH = str(Path(sys.executable).with_name("tropbench"))
REPEATS = {
    "bisector --dim 6 --trials 1000": 5,
    "reproduce --table 1": 3,
    "bisector --dim 11 --trials 10000000": 1,
    "bisector --dim 1000": 1,
}


def whole_process(arguments: str, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak memory in megabytes."""
    start = time.perf_counter()
    command = [TROPBENCH, *arguments.split(), f"out={folder / 'run'}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"tropbench {arguments} failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def seconds_per_trial(method: Method, trials: int) -> float:
    sample_counts(2, 1, method=method)  # Imports are not part of a trial.
    start = time.perf_counter()
    sample_counts(6, trials, method=method)
    return (time.perf_counter() - start) / trials


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for arguments, repeats in REPEATS.items():
            folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(repeats)]
            seconds, memory = zip(*(whole_process(arguments, folder) for folder in folders), strict=True)
            rows.append([f"tropbench {arguments}", f"{statistics.median(seconds):.2f} s", f"{max(memory):.0f} MB"])
        law = json.loads((folders[-1] / "run" / "result.json").read_text())["metrics"]["exact"]
    print(tabulate(rows, ["Command", "Time", "Peak memory"], tablefmt="github"))
    print(f"\nAt dim 1000, the exact law sums to 1 within {abs(sum(law.values()) - 1):.0e}.")

    formula, lp = seconds_per_trial("formula", 1_000_000), seconds_per_trial("lp", 3)
    print(f"One trial at dim 6: formula {1e9 * formula:.0f} ns, lp {lp:.2f} s, a ratio of {lp / formula:,.0f}.")


if __name__ == "__main__":
    main()
