"""`tropbench train`"""

from dataclasses import asdict, dataclass

from tropbench.commands.base import Context, Outcome
from tropbench.commands.model_settings import ModelExperiment
from tropbench.commands.setup import load_setup
from tropbench.models import accuracy
from tropbench.report.figures import draw_learning_curve
from tropbench.report.results import Headline
from tropbench.report.tables import Table, percent, write_csv


@dataclass(frozen=True)
class Settings(ModelExperiment):
    always_trains = True


def run(settings: Settings, context: Context) -> Outcome:
    setup = load_setup(settings, context, vet=None)
    assert setup.checkpoint
    history = [asdict(epoch) for epoch in setup.checkpoint.history]
    test_accuracy = accuracy(setup.model, setup.dataset.test)
    best_validation = max(epoch["validation_accuracy"] for epoch in history)

    rows = ([number, *epoch.values()] for number, epoch in enumerate(history, 1))
    write_csv(context.folder / "learning_curve.csv", ["epoch", *history[0]], rows)
    draw_learning_curve(
        context.folder / "learning_curve.png", history, settings.train.schedule == "plateau", settings.objective.measure
    )
    cells = {"Model": settings.model.name, "Top": settings.top.name, "Data": settings.data.name}
    cells |= {"Epochs": str(len(history)), "Best validation accuracy": percent(best_validation, 2)}
    cells["Test accuracy"], note = percent(test_accuracy, 2), ""
    if (kept := settings.train.kept(setup.checkpoint.history)).robust_accuracy is not None:
        cells[f"Validation accuracy {settings.objective.measure}"] = percent(kept.robust_accuracy)
        note = "That figure chose the epoch, and is rough. Use audit or certify for a robust accuracy to report."
    table = Table("train", "Training", list(cells), [list(cells.values())], note)
    outcome = Outcome(
        {"test_accuracy": test_accuracy, "history": history, "checkpoint": str(setup.checkpoint.path)},
        [table],
        {"learning_curve.png": "The learning curve. Dotted lines mark cuts of the learning rate."},
        f"Checkpoint: {setup.checkpoint.path}",
        [Headline("Test accuracy", test_accuracy, "share"), Headline("Epochs", len(history), "count")],
    )
    return setup.described(outcome, len(setup.dataset.test), test_accuracy)
