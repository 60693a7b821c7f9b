"""tropbench bisector descent=true: plain and altered descent on the paper's equation 41."""

from tropbench.commands.base import Context, Outcome
from tropbench.geometry.descent import (
    START,
    STEP_SIZE,
    STEPS,
    altered_descent,
    components,
    plain_descent,
    turns,
)
from tropbench.report.tables import Table, number

_LAST_STEPS = 20
_SHRINKING_TAU = 1.0
_CONSTANT_TAU = -0.1  # Below the minimum of max(h), so that both components count near it.


def run(context: Context) -> Outcome:
    from tropbench.report.bisector_plots import draw_descents

    descents = {
        "plain": ("Plain", plain_descent()),
        "altered_shrinking": (
            f"Altered, τ shrinking from {_SHRINKING_TAU:g}",
            altered_descent(_SHRINKING_TAU),
        ),
        "altered_constant": (f"Altered, τ = {_CONSTANT_TAU:g}", altered_descent(_CONSTANT_TAU)),
    }
    draw_descents(context.folder / "descent.png", dict(descents.values()))
    metrics, rows = {}, []
    for name, (title, path) in descents.items():
        value = float(components(path[-_LAST_STEPS:]).max(axis=-1).mean())
        metrics[name] = {"turns": turns(path), "final_value": value}
        rows.append([title, str(turns(path)), number(value)])
    table = Table(
        "descent",
        f"{STEPS} steps of size {STEP_SIZE} on max(h) from {START}",
        ["Descent", "Turns of x2", f"Mean max(h), last {_LAST_STEPS} steps"],
        rows,
        "h is the paper's equation 41. The least value of max(h) is 0.",
    )
    return Outcome(metrics, [table], {"descent.png": "Plain descent (the paper's Figure 7) beside the altered descent"})
