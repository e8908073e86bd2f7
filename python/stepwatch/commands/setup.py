"""`stepwatch setup`."""

import argparse

from stepwatch import adapter
from stepwatch.commands import CANNOT_RUN
from stepwatch.messages import say


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="stepwatch setup",
        description="Build the adapter for the installed torch, so that jobs need no compiler.",
    ).parse_args(argv)
    try:
        print(adapter.ensure())
    except adapter.SetupError as error:
        say(str(error))
        return CANNOT_RUN
    return 0
