"""Renders a page. Every value is escaped, so that users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
GENERATOR_TAG = b'<meta name="generator" content="vdlm_hf">'


def require_free(path: str | Path) -> None:
    """A page may replace an earlier page, and nothing else."""
    path = Path(path)
    if path.is_dir() or (path.is_file() and path.stat().st_size and GENERATOR_TAG not in path.read_bytes()):
        raise ValueError(f"{path} exists, and is not a page that vdlm_hf wrote. Choose another name.")


def write_page(path: str | Path, template: str, **values: Any) -> None:
    require_free(path)
    page = TEMPLATES.get_template(template).render(**values)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")
