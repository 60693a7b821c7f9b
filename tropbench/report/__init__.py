"""Tables, figures and the HTML page, made from saved results alone."""

from tropbench.report.rows import load_rows

__all__ = ["load_rows"]
