"""Self-contained HTML pages: the report of a training run, and the trace of a generation."""

from .trace import write_trace
from .training import write_training_report

__all__ = ["write_trace", "write_training_report"]
