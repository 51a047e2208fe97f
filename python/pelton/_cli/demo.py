"""Trains a small character-level GPT, then prints its held-out loss and a sample."""

import argparse

from pelton._cli import arguments


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text_file", nargs="?", metavar="TEXT_FILE", help="default: Python's language reference")
    parser.add_argument("--seconds", type=arguments.positive, default=30.0, help="how long to train (default: 30)")
    parser.add_argument("--length", type=arguments.count, default=400, help="characters in the sample (default: 400)")
    parser.add_argument("--seed", type=arguments.seed, default=0, metavar="N", help="for weights, batches and sampling")


def run(options: argparse.Namespace) -> None:
    from pelton import _demo

    _demo.run(options.text_file, options.seconds, options.length, options.seed)
