"""The holding of signals by itself, in processes that need no torch."""

import signal
import subprocess
import sys

import pytest
from jobs import PATIENCE_SECONDS

PRELUDE = """
import faulthandler, os, signal, time
from signal import SIGTERM, SIGUSR2, raise_signal
from stepwatch import _core
def own(*_): print("own", flush=True)
def hold(grace=3600, ender=0): _core.hold_signals(grace, ender, 0)
def held(): print(_core.held_signal(), flush=True)
"""

CASES = {
    "it takes effect after the grace": (
        "hold(0.1); raise_signal(SIGUSR2); time.sleep(3600)",
        (-signal.SIGUSR2, ""),
    ),
    "the launcher's is not held": (
        "hold(ender=os.getpid()); os.kill(os.getpid(), SIGTERM); held()",
        (-signal.SIGTERM, ""),
    ),
    "an earlier handler runs once, and the process outlives the grace": (
        "signal.signal(SIGTERM, own); hold(0.01); raise_signal(SIGTERM); time.sleep(0.2); held()",
        (0, "own 15"),
    ),
    "a later handler runs, and finds the default before it": (
        "hold(); print(signal.signal(SIGTERM, own).name); held(); raise_signal(SIGTERM); held()",
        (0, "SIG_DFL 0 own 15"),
    ),
    "a later handler may pass the signal back": (
        "signal.signal(SIGTERM, own); hold(); faulthandler.register(SIGTERM, chain=True); held();"
        "raise_signal(SIGTERM); held()",
        (0, "0 own 15"),
    ),
    "an ignored one stays ignored": (
        "signal.signal(SIGTERM, signal.SIG_IGN); hold(); raise_signal(SIGTERM); held()",
        (0, "0"),
    ),
    "a forked child holds nothing": (
        "hold(); os.fork() or raise_signal(SIGTERM); print(os.wait()[1])",
        (0, "15"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_held_signal(case):
    program, expected = CASES[case]
    command = (sys.executable, "-c", PRELUDE + program)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (result.returncode, " ".join(result.stdout.split())) == expected, result.stderr
