import subprocess
import sys

import pytest

from tropbench.runner.compose import CONF


def test_help_imports_nothing_heavy():
    program = "import sys; from tropbench.cli import main; main(['attack', '--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "Examples:" in words and not {"torch", "numpy", "hydra", "matplotlib"} & set(words)


@pytest.mark.parametrize("group", ["model", "top", "data", "gd", "tau", "objective", "detector"])
def test_help_lists_every_option_of_every_group(cli, group):
    listed = cli("--help").stdout.partition(f" {group}= ")[2].partition("=")[0].split()
    assert {path.stem for path in (CONF / group).glob("*.yaml")} <= set(listed)
