"""The `pelton` command. Each subcommand has a function that declares it, and imports what it needs when it runs."""

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence

import pelton as pt

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="pelton", description=pt.__doc__)
    parser.add_argument("--version", action="version", version=f"pelton {pt.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    _declare_demo(commands.add_parser("demo", help="train a small GPT on some text, and let it write"))
    options = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        options.run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (pt.Error, OSError) as error:
        print(f"pelton {options.command}: {_explain(error)}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _declare_demo(parser: argparse.ArgumentParser) -> None:
    def run(options: argparse.Namespace) -> None:
        from pelton import _demo

        _demo.run(options.text_file, options.seconds, options.seed)

    parser.description = "Trains a small character-level GPT, then prints its held-out loss and a sample."
    parser.add_argument("text_file", nargs="?", metavar="TEXT_FILE", help="default: Python's language reference")
    parser.add_argument("--seconds", type=_seconds, default=30.0, help="how long to train (default: 30)")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="for weights, batches and sampling")
    parser.set_defaults(run=run)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")


def _seed(text: str) -> int:
    if text.isdecimal() and int(text) < 2**64:
        return int(text)
    raise argparse.ArgumentTypeError(f"needs a whole number from 0 to 2**64 - 1, not {text!r}")
