"""The optional libraries, and the prompts that lm-eval's task files hold."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ..data.parsers import Row


def optional(module: str) -> Any:
    """A module that the `eval` extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f'This needs {error.name}. In the clone of vdlm_hf, run: pip install ".[eval]"') from error


def task_folder() -> Path:
    return Path(optional("lm_eval").__file__).parent / "tasks"


@cache
def task_file(name: str) -> dict[str, Any]:
    # Functions stay unresolved, since importing some of them downloads a metric.
    return optional("lm_eval.tasks._yaml_loader").load_yaml(task_folder() / name, resolve_func=False)


def task_prompt(name: str, row: Row) -> str:
    return optional("lm_eval.utils").apply_template(task_file(name)["doc_to_text"], row)
