"""Flags, with defaults from a YAML file."""

import argparse
import os
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from transformers import HfArgumentParser

from .flags import with_home_expanded

EPILOG = "--config FILE reads any of these options from a YAML file. --traceback shows where an error came from."


def parse_options(classes: list[type], argv: list[str], **parser_options: Any) -> tuple[Any, ...]:
    """One instance of each dataclass. A flag beats `--config FILE`, and a misspelt name in either is an error."""
    parser = HfArgumentParser(classes, allow_abbrev=False, epilog=EPILOG, **parser_options)
    flags, unknown = _apply_config(parser, argv)
    *options, unused = parser.parse_args_into_dataclasses(
        flags, return_remaining_strings=True, look_for_args_file=False
    )
    if unknown := unknown + unused:
        raise ValueError(f"Unknown option: {' '.join(unknown)}. Check the spelling, or see --help.")
    return tuple(options)


def peek_options(options_class: type, argv: list[str]) -> Any:
    """One dataclass, from a command line that also holds other options."""
    parser = HfArgumentParser([options_class], allow_abbrev=False, add_help=False)
    flags, _ = _apply_config(parser, argv)
    return parser.parse_args_into_dataclasses(flags, return_remaining_strings=True, look_for_args_file=False)[0]


def _apply_config(parser: HfArgumentParser, argv: list[str]) -> tuple[list[str], list[str]]:
    """Make the file's settings the parser's defaults. Returns the other flags, and the names that it lacks."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", nargs="?", default=[])
    found, flags = finder.parse_known_args(with_home_expanded(argv))
    if not found.config:
        return flags, []
    path, *others = found.config
    if path is None or others:
        raise ValueError("--config needs the name of one YAML file.")
    settings = _read_config(Path(path))
    hints = {name: hint for owner in parser.dataclass_types for name, hint in get_type_hints(owner).items()}
    # A flag's negation, --no_NAME, comes after it and has the same destination.
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest in hints}
    for name in settings.keys() & actions.keys():
        try:
            parser.set_defaults(**{name: _converted(*settings[name], actions[name], hints[name])})
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ValueError(f"{path}: `{name}` cannot be {settings[name][0]!r}: {error}. Correct it.") from error
        actions[name].required = False
    return flags, [name for name in settings if name not in actions]


def _read_config(path: Path) -> dict[str, tuple[Any, yaml.Node]]:
    """Each setting's value, and its node, which has the text as it was typed. `env` is applied, as TRL does."""
    content = path.read_bytes()
    try:
        values, root = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"The config file is not valid YAML: {error}") from error
    if not (
        isinstance(root, yaml.MappingNode) and isinstance(values, dict) and isinstance(values.get("env", {}), dict)
    ):
        raise ValueError(f"{path} must hold lines such as `max_steps: 100`, and `env` lines such as `NAME: value`.")
    names = [str(key.value) for key, _ in root.value]
    if len(set(names)) < len(names):
        raise ValueError(f"{path} sets `{max(names, key=names.count)}` twice. Keep one.")
    os.environ.update({str(name): str(value) for name, value in values.pop("env", {}).items()})
    # This resolves `<<`, which merges other settings in.
    yaml.SafeLoader("").flatten_mapping(root)
    nodes = {str(key.value): node for key, node in root.value}
    return {str(name): (value, nodes.get(name, root)) for name, value in values.items()}


def _converted(value: Any, node: yaml.Node, action: argparse.Action, hint: Any) -> Any:
    """What the flag would make of the same text. YAML itself reads `no` as false, 007 as 7 and 1e-3 as text."""
    kinds = {get_origin(kind) or kind for kind in (hint, *get_args(hint))}
    if value is None:
        if action.required or (action.default is not None and type(None) not in kinds):
            raise ValueError("it needs a value")
        return None
    if isinstance(value, bool | dict) and type(value) in kinds:
        return value
    items = node.value if isinstance(value, list) and list in kinds else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("it takes a single value, and text with brackets needs quotes")
    read: Any = action.type
    texts = (with_home_expanded([f"--{action.dest}", item.value])[1] for item in items)
    cells = [text if get_origin(read) else read(text) for text in texts]
    if action.choices and cells[0] not in action.choices:
        raise ValueError(f"it must be one of {', '.join(map(str, action.choices))}")
    return cells if isinstance(value, list) or action.nargs == "+" else cells[0]
