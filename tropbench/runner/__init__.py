"""All that knows Hydra: from a command line to checked jobs, their run folders and their launchers."""

from tropbench.runner.main import run_command

__all__ = ["run_command"]
