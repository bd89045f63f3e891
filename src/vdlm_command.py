"""The `vdlm` command. It sits outside the package, whose import loads torch, so that `--help` answers at once."""

import argparse
import io
import os
import sys
import traceback
from importlib import import_module

COMMANDS = {
    "train": "train a model on your rows, and score it",
    "generate": "generate text from one prompt or a file of prompts",
    "invert": "turn embeddings back into text",
    "evaluate": "score a model, or a file of predictions, on a benchmark or your own rows",
    "convert": "convert a vec2text or MDLM checkpoint",
    "push": "upload a model or adapter to the Hub, with its card",
}
TRACEBACK_FLAG = "--traceback"
# The statuses that a shell gives to a program ended by SIGINT and by SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    shows_traceback, argv = TRACEBACK_FLAG in argv, [word for word in argv if word != TRACEBACK_FLAG]
    parser = argparse.ArgumentParser(
        prog="vdlm",
        description="\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        epilog="Run `vdlm COMMAND --help` for a command's options. --traceback shows where an error came from.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(argv[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe or a file would get the locale's code page, which cannot hold most text.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        # transformers would show a bar for every load and save.
        import_module("transformers.utils.logging").disable_progress_bar()
        flags = import_module("vdlm_hf.cli.flags").with_home_expanded(argv[1:])
        import_module(f"vdlm_hf.cli.{command}").main(flags)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ValueError, OSError, KeyboardInterrupt) as error:
        if shows_traceback:
            traceback.print_exc()
        is_interrupt = isinstance(error, KeyboardInterrupt)
        print(f"vdlm {command}: {'interrupted' if is_interrupt else error}", file=sys.stderr)
        return INTERRUPTED if is_interrupt else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
