"""The `stepwatch` command. Each subcommand is a module with a `main`, imported when chosen."""

import argparse
import importlib
import sys

from stepwatch.exit_codes import CANNOT_RUN as CANNOT_RUN
from stepwatch.importing import without_collections
from stepwatch.messages import say

_SUBCOMMANDS = {
    "run": "launch a job through torchrun, and watch it",
    "report": "print the verdict on a finished or running job",
    "stop": "have a running job save at an agreed step, and end",
    "drill": "plant faults in small real jobs, and score the verdicts",
    "setup": "build the adapter for the installed torch, ahead of time",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"stepwatch {version('stepwatch')}")
        parser.exit()


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="stepwatch",
        description="Names the rank that made a distributed PyTorch job hang, crash or crawl.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    for name, text in _SUBCOMMANDS.items():
        subcommands.add_parser(name, help=text)
    name = parser.parse_args(sys.argv[1:2]).subcommand
    try:
        with without_collections():
            subcommand = importlib.import_module(f"stepwatch.commands.{name}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        say(f"`stepwatch {name}` needs PyTorch 2.11 or newer: `pip install torch`")
        return CANNOT_RUN
    status: int = subcommand.main(sys.argv[2:])
    return status
