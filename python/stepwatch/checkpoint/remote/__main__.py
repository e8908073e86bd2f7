"""Uploads the parts of checkpoints that a job has left on this node."""

import argparse
import sys
from pathlib import Path

from stepwatch._core import CheckpointError
from stepwatch.checkpoint.remote import leftovers
from stepwatch.messages import say


def main() -> int:
    parser = argparse.ArgumentParser("python -m stepwatch.checkpoint.remote", description=__doc__)
    parser.add_argument("spools", nargs="+", type=Path, help="the folders that the job named")
    status = 0
    for spool in parser.parse_args().spools:
        try:
            leftovers.upload(spool)
        except (OSError, CheckpointError) as error:
            say(str(error))
            status = 1
        status |= spool.exists()
    return status


sys.exit(main())
