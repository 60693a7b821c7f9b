"""Times a whole tropbench process. Nothing here imports torch."""

import os
import subprocess
import sys
import tempfile
import time

# A process inherits its parent's peak memory, so a small one stands between us and the one that is measured.
_MEASURE = """
import os, resource, subprocess, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
subprocess.run(sys.argv[2:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_command(*words, cores=None):
    """The seconds and the peak megabytes of a whole tropbench process, on the first `cores` cores. Linux only."""
    command = [sys.executable, "-c", _MEASURE, cores or os.cpu_count(), sys.executable, "-m", "tropbench", *words]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        kilobytes = subprocess.check_output(list(map(str, command)), cwd=folder)
        return time.perf_counter() - began, int(kilobytes) / 1024
