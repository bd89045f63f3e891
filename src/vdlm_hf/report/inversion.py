"""The report of an inversion: what is recovered, beside what a search index keeps, under each setting."""

from pathlib import Path
from typing import Any

from .pages import write_page

SAMPLES_OF_EACH_SETTING = 8


def write_inversion_report(path: str | Path, *, results: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
    """The arguments are those that `evaluate` gives for stored vectors."""
    samples = {
        name: [row for row in predictions if row["setting"] == name][:SAMPLES_OF_EACH_SETTING]
        for name in (entry["setting"] for entry in results["sweep"])
    }
    write_page(path, "inversion.html", results=results, samples=samples)
