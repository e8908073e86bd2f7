"""`stepwatch report`."""

import argparse
import json
import sys

from stepwatch.commands import CANNOT_RUN
from stepwatch.messages import say
from stepwatch.report.model import UnreadableRecord, read


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stepwatch report",
        description="Print the verdict on a finished or running job.",
        epilog="Exits 0 with no finding, 1 with findings, and 2 when it cannot read the record.",
    )
    parser.add_argument(
        "places",
        nargs="+",
        metavar="DIR",
        help="what was given as --dir or STEPWATCH_DIR; or folders, .swr files and archives "
        "gathered from several nodes",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--attempt", type=int, metavar="N", help="default: the latest")
    parser.add_argument("--baseline", metavar="DIR", help="say what changed against this good run")
    parser.add_argument(
        "--history",
        nargs="+",
        action="extend",
        default=[],
        metavar="DIR",
        help="other runs, or folders of runs, in which to look for hosts that keep turning up",
    )
    for flag, text in (
        ("--tokens-per-step", "over all ranks; adds the throughput"),
        ("--flops-per-step", "over all ranks; adds the MFU"),
        ("--peak-flops", "of one device, each second; default: known for common GPUs, in bfloat16"),
    ):
        parser.add_argument(flag, type=float, metavar="N", help=text)
    arguments = parser.parse_intermixed_args(argv)
    try:
        report = read(
            arguments.places,
            arguments.attempt,
            baseline=arguments.baseline,
            history=arguments.history,
            tokens_per_step=arguments.tokens_per_step,
            flops_per_step=arguments.flops_per_step,
            peak_flops=arguments.peak_flops,
        )
    except (UnreadableRecord, ValueError) as error:
        say(str(error))
        return CANNOT_RUN
    if arguments.json:
        print(json.dumps(report.as_dict()))
    else:
        from stepwatch.report import terminal  # --json does without rich

        terminal.print_report(report, sys.stdout)
    return 1 if report.findings else 0
