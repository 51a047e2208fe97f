"""Lists the devices, and says why any plugin cannot be loaded."""

import argparse

from pelton import providers
from pelton._cli.output import print_json, print_table


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(options: argparse.Namespace) -> None:
    found = [
        {"device": str(device), "hardware": hardware, "version": provider.version, "library": provider.path}
        for provider in map(providers.get, providers.available())
        for device, hardware in zip(provider.devices, provider.descriptions, strict=True)
    ]
    errors = providers.load_errors()
    if options.json:
        print_json({"devices": found, "load_errors": errors})
        return
    rows = [[*map(str, [*row.values()][:-1]), row["library"] or "built in"] for row in found]
    print_table("devices", [*found[0]], rows)
    if errors:
        print_table("problems", ["provider", "reason"], [*errors.items()])
