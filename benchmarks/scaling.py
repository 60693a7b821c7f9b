"""A sweep on one core and on two, and an attack's time and memory as it grows."""

import json
import tempfile
from pathlib import Path

from common import arguments, show
from processes import run_command

from tropbench.data import Mnist
from tropbench.models import Blueprint, trained

options = arguments(__doc__, effort=0.25)
checkpoint = trained(Blueprint(), Mnist().load(), options.store).path
attack = ["attack", f"checkpoint={checkpoint}"]

sweep = [*attack, "-m", "seed=range(8)", "n=500"]
one, two = run_command(*sweep, cores=1)[0], run_command(*sweep, "hydra/launcher=joblib", cores=2)[0]
show(["8 jobs on one core, seconds", "with joblib on two", "speed-up"], [[one, two, one / two]])

rows = []
for size in (["n=1000"], ["n=10000"], ["n=20", "msp=30"]):
    with tempfile.TemporaryDirectory() as out:
        seconds, megabytes = run_command(*attack, f"gd.effort={options.effort}", *size, f"out={out}")
        metrics = json.loads(Path(out, "result.json").read_bytes())["metrics"]
    rows.append([" ".join(size), metrics["attacked"], seconds, metrics["seconds"], megabytes])
show(["attack", "images", "seconds", "of them in the attack", "peak MB"], rows)
