"""Records of jobs that never ran: one rank on each host."""

import json
import secrets
import subprocess
import sys

from jobs import TESTS

HOSTS = ["n1", "n2", "n3"]


def attempt(folder, began_at, fate="finish", culprit=None, **more):
    """`{host}` in the folder gives each node a run directory of its own."""
    usual = {"launch": secrets.token_hex(8), "hosts": HOSTS, "skews": {}, "job": ""}
    usual |= {"steps": 10, "resumed": None, "saved": None}
    named = {"dir": str(folder), "began_at": 1.8e9 + began_at, "fate": fate, "culprit": culprit}
    return usual | named | more


def write(*attempts):
    script = TESTS / "scripts" / "write_records.py"
    subprocess.run([sys.executable, script], input=json.dumps(attempts), text=True, check=True)
