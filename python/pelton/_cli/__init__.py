"""The `pelton` command. Each subcommand is a module whose `declare` adds its options, and whose `run` does the work."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import pelton as pt
from pelton._cli import bench, chat, demo, devices, finetune, inspect, profile, quantize, run
from pelton._terminal.tables import printable

_COMMANDS = {
    "chat": (chat, "chat with a language model, or get one answer"),
    "finetune": (finetune, "fine-tune a language model, or make a classifier of an encoder"),
    "inspect": (inspect, "list an ONNX model's inputs, outputs, inner values and weights"),
    "run": (run, "run an ONNX model once"),
    "bench": (bench, "time an ONNX model"),
    "profile": (profile, "show where an ONNX model's time goes"),
    "quantize": (quantize, "write an ONNX model with weights of 8 bits or fewer"),
    "devices": (devices, "list the devices, and the plugins that cannot be loaded"),
    "demo": (demo, "train a small GPT on some text, and let it write"),
}
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="pelton", description=pt.__doc__)
    parser.add_argument("--version", action="version", version=f"pelton {pt.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.declare(commands.add_parser(name, help=summary, description=module.__doc__))
    # Older versions of argparse leave over the prompt or the input files that follow an option.
    options, rest = parser.parse_known_args(arguments)
    if len(rest) == 1 and vars(options).get("prompt", "") is None and not rest[0].startswith("-"):
        options.prompt = rest.pop()
    if rest and ("inputs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    if rest:
        options.inputs = options.inputs + rest

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        _COMMANDS[options.command][0].run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (pt.Error, OSError, MemoryError) as error:
        print(f"pelton {options.command}: {printable(_explain(error))}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str:
    """In one line."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    first, *rest = (line.strip() for line in (str(error) or "out of memory").split("\n"))
    return f"{first} {'; '.join(rest)}".rstrip()
