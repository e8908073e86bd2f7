"""Spares DataLoader workers the signals that their rank holds back.

Slurm signals every process, and torchrun each rank's process group. A worker that died of it would
raise in its rank. Workers start before the script first asks whether to stop, so each looks for
its rank's beacon only when a signal comes.
"""

import contextlib
import functools
import os
import socket
from pathlib import Path
from types import ModuleType

from stepwatch import _core
from stepwatch.late_imports import when_imported


def install() -> None:
    when_imported("torch.utils.data._utils.signal_handling", _follow_torchs_handlers)


@functools.cache
def light_beacon() -> socket.socket:
    """Workers are spared from now on."""
    beacon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    beacon.bind(_beacon_address(os.getpid()))
    return beacon


def _beacon_address(pid: int) -> str:
    # Containers may share a network, and so these addresses, while their pids are the same.
    return f"\0stepwatch-holds-{Path('/proc/self/ns/pid').stat().st_ino}-{pid}"


def _follow_torchs_handlers(module: ModuleType) -> None:
    set_torchs_handlers = module._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        with contextlib.suppress(OSError):
            _core.shield_worker(os.getppid(), _beacon_address(os.getppid()))

    vars(module)["_set_worker_signal_handlers"] = set_handlers
