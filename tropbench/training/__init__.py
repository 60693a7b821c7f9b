"""Training, and the store of trained models."""

from tropbench.training.blueprint import Blueprint
from tropbench.training.checkpoints import Checkpoint, load_checkpoint
from tropbench.training.loop import Training
from tropbench.training.objectives import IntervalTraining, Objective, PgdTraining, Standard, Trades
from tropbench.training.reuse import stored_checkpoint, trained

__all__ = [
    "Blueprint",
    "Checkpoint",
    "IntervalTraining",
    "Objective",
    "PgdTraining",
    "Standard",
    "Trades",
    "Training",
    "load_checkpoint",
    "stored_checkpoint",
    "trained",
]
