"""The look that all figures share, and how they are saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from tropbench.files import replacing

_COLOURS = [each for name in ("tab10", "tab20b") for each in matplotlib.colormaps[name].resampled(10)(range(10))]
"""Twenty, since matplotlib's own ten would repeat among the detectors or the jobs of a sweep."""
_STYLE = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}


@contextmanager
def drawing(path: Path, width: float = 6.0, height: float = 4.0) -> Iterator[Figure]:
    """Yield an empty figure, sized in inches, and save it as PNG and as PDF. It needs no display."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format="png")
        figure.set_layout_engine("none")  # It is laid out already.
        with replacing(path.with_suffix(".pdf")) as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
