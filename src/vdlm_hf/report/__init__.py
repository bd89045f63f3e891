"""Self-contained HTML pages: the reports of a training run and of an inversion, and the trace of a generation."""

from .inversion import write_inversion_report
from .trace import write_trace
from .training import write_training_report

__all__ = ["write_inversion_report", "write_trace", "write_training_report"]
