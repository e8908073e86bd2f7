"""`stepwatch stop`: has a running job save at an agreed step, and end."""

import argparse

from stepwatch.exit_codes import CANNOT_RUN
from stepwatch.messages import say
from stepwatch.options import parse_duration
from stepwatch.stops import request_file
from stepwatch.storage.location import parse_location


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stepwatch stop",
        description="Have a running job save at an agreed step, and end. Exits with 0 once the "
        "job has the request, 1 if no job answers, and 2 if it cannot ask.",
    )
    parser.add_argument("dir", help="the job's --dir")
    parser.add_argument("--wait", default="10s", metavar="T", help="for an answer (default: 10s)")
    arguments = parser.parse_args(argv)
    try:
        folder, patience = parse_location(arguments.dir), parse_duration(arguments.wait)
        answer = request_file.send(folder, patience)
    except ValueError as error:
        say(str(error))
        return CANNOT_RUN
    except OSError as error:
        say(f"cannot leave a request in {arguments.dir}: {error}. Give the job's own --dir.")
        return CANNOT_RUN
    if answer is None:
        say(
            f"no job answered in {folder} within {patience:g} s. One that is running may yet see "
            "the request, on slow storage; one that starts later ignores it."
        )
        return 1
    if answer is request_file.Answer.PENDING:
        say(
            "the job has the request, but its script has not called checkpoints.due() or "
            "stepwatch.should_stop() so far. It stops once it does; to end it now, send SIGTERM."
        )
    else:
        say("the job has the request, and stops at the next step that its ranks agree on")
    return 0
