"""Shows where an ONNX model's time goes, by operation and by node. The first run, which compiles, is left out."""

import argparse

import pelton as pt
from pelton._cli import arguments, feed
from pelton._cli.output import print_json
from pelton._cli.run import open_session
from pelton._debug import summary


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.declare_model(parser)
    feed.declare(parser)
    parser.add_argument("--runs", type=arguments.count, default=10, metavar="N", help="how many runs (default: 10)")
    parser.add_argument("--rows", type=arguments.count, default=20, metavar="N", help="of each table (default: 20)")
    parser.add_argument("--trace", "-o", metavar="FILE", help="also write a trace for Perfetto")


def run(options: argparse.Namespace) -> None:
    session = open_session(options)
    inputs = feed.Feed(session._model.inputs, options)
    session.run(None, inputs.arrays)
    with pt.profile() as profile:
        for _ in range(options.runs):
            session.run(None, inputs.arrays)
            pt.sync()
    if options.trace is not None:
        profile.save(options.trace)
    if options.json:
        tables = {f"by_{way}": summary.rows(profile._so_far(), way) for way in ("operation", "site")}
        print_json({"inputs": inputs.report(), "execution": session.explain(), "runs": options.runs, **tables})
        return
    feed.print_inputs(inputs.report())
    print(*(profile.table(way, rows=options.rows) for way in ("operation", "site")), sep="\n\n")
