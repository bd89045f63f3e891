"""Renders a page. Every value is escaped, so that users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)


def write_page(path: str | Path, template: str, **values: Any) -> None:
    page = TEMPLATES.get_template(template).render(**values)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")
