"""`tropbench train`"""

from dataclasses import asdict, dataclass

from tropbench.commands.base import Context, Outcome
from tropbench.commands.subject import ModelExperiment, load_subject
from tropbench.models import accuracy
from tropbench.report.figures import draw_learning_curve
from tropbench.report.results import Headline
from tropbench.report.tables import Table, percent, write_csv


@dataclass(frozen=True)
class Settings(ModelExperiment):
    pass


def run(settings: Settings, context: Context) -> Outcome:
    subject = load_subject(settings, context, fine_tune=True)
    assert subject.checkpoint
    history = [asdict(epoch) for epoch in subject.checkpoint.history]
    test_accuracy = accuracy(subject.model, subject.dataset.test)
    best_validation = max(epoch["validation_accuracy"] for epoch in history)

    rows = ([number, *epoch.values()] for number, epoch in enumerate(history, 1))
    write_csv(context.folder / "learning_curve.csv", ["epoch", *history[0]], rows)
    draw_learning_curve(context.folder / "learning_curve.png", history)
    names = [settings.model.name, settings.top.name, settings.data.name]
    table = Table(
        "train",
        "Training",
        ["Model", "Top", "Data", "Epochs", "Best validation accuracy", "Test accuracy"],
        [[*names, str(len(history)), percent(best_validation, 2), percent(test_accuracy, 2)]],
    )
    return Outcome(
        {"test_accuracy": test_accuracy, "history": history, "checkpoint": str(subject.checkpoint.path)},
        [table],
        {"learning_curve.png": "The learning curve. Dotted lines mark cuts of the learning rate."},
        f"Checkpoint: {subject.checkpoint.path}",
        [Headline("Test accuracy", test_accuracy, "share"), Headline("Epochs", len(history), "count")],
    )
