"""Flags, with defaults from a YAML file."""

from typing import Any

import yaml
from trl import TrlParser


class OptionParser(TrlParser):
    def set_defaults_with_config(self, **settings: Any) -> list[str]:
        # YAML reads 1e-3 as text and checks no types. As text, a number goes through its flag's own conversion.
        numeric = {action.dest for action in self._actions if action.type in (int, float)}
        as_flags = {name: str(value) for name, value in settings.items() if name in numeric and value is not None}
        return list(super().set_defaults_with_config(**settings | as_flags))


def parse_options(classes: list[type], argv: list[str], **parser_options: Any) -> tuple[Any, ...]:
    """One instance of each dataclass. A flag beats `--config FILE`, and a misspelt name in either is an error."""
    parser = OptionParser(classes, allow_abbrev=False, **parser_options)
    parser.epilog = "--config FILE reads any of these options from a YAML file."
    return _parse(parser, argv, leaving_others=False)


def peek_options(options_class: type, argv: list[str]) -> Any:
    """One dataclass, from a command line that also holds other options."""
    return _parse(OptionParser([options_class], allow_abbrev=False, add_help=False), argv, leaving_others=True)[0]


def _parse(parser: OptionParser, argv: list[str], leaving_others: bool) -> tuple[Any, ...]:
    if argv and argv[-1] == "--config":
        raise ValueError("--config needs the name of a YAML file.")
    try:
        return tuple(parser.parse_args_and_config(argv, return_remaining_strings=leaving_others))
    except yaml.YAMLError as error:
        raise ValueError(f"The config file is not valid YAML: {error}") from error
