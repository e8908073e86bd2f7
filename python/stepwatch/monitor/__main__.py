"""The monitor's process. Started by stepwatch.monitor.client, never by hand."""

import json
import os
import signal
import socket
import sys

from stepwatch.launch import Launch
from stepwatch.monitor.server import Server
from stepwatch.options import Options


def main() -> None:
    # Schedulers signal every process of a job, and this one must see the others out.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    settings = json.loads(sys.argv[1])
    listener = socket.socket(fileno=settings.pop("fd"))
    if not settings.pop("has_launcher") and os.fork() != 0:
        os._exit(0)
    Server(listener, Options.resolve({}), Launch(**settings)).serve()
    os._exit(0)  # threads may be stuck in a dead file system


main()
