"""One self-contained HTML page about some runs. It reads their folders, and needs no torch."""

from fastrl.report.page import write_report

__all__ = ["write_report"]
