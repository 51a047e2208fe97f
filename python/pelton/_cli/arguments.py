"""The kinds of value that options take."""

import argparse
import math


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")


def seed(text: str) -> int:
    if text.isdecimal() and int(text) < 2**64:
        return int(text)
    raise argparse.ArgumentTypeError(f"needs a whole number from 0 to 2**64 - 1, not {text!r}")


def count(text: str) -> int:
    if text.isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")


def declare_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", metavar="NAME", help="such as cuda:0 (default: cpu)")


def declare_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an .onnx file, a folder with one, or a name on the Hugging Face hub"
    )
    parser.add_argument("--file", metavar="NAME", help="which of several .onnx files in the folder or on the hub")


def declare_model(parser: argparse.ArgumentParser) -> None:
    declare_source(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
