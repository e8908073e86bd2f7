"""Starts `stepwatch` by a fork of a process that has imported torch, to spare each drill that.

The soak, and every other test of a launch, starts it as users do.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from stepwatch import commands, drills

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(__name__, "torch.distributed.run", "torch._dynamo", "torch.distributed.fsdp"),
        *("torch.distributed.pipelining", "torch.distributed.tensor.parallel"),
    ]
)


def _main(arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    # As new programs do, forked ranks get a session, and with it their own share of the cores.
    launcher = os.getpid()
    os.register_at_fork(after_in_child=lambda: os.getppid() == launcher and os.setsid())
    sys.argv = ["stepwatch", *arguments]
    sys.exit(commands.main())


class Launcher:
    """As much of Popen as run_drill uses. The ranks are new programs, as usual."""

    def __init__(self, arguments, log):
        self._process = _CONTEXT.Process(target=_main, args=(arguments, log, dict(os.environ)))
        self._process.start()
        self.terminate = self._process.terminate

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("stepwatch", timeout)
        return self._process.exitcode


def with_forked_ranks(arguments, log):
    """Only for drills that run to their end, since forked ranks die in another way."""
    module = arguments.index("-m")
    script = Path(drills.__file__).with_name("__main__.py")
    forked = ["--run-path", "--start-method=fork", str(script)]
    return Launcher([*arguments[:module], *forked, *arguments[module + 2 :]], log)
