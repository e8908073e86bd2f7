"""How soon a hang is named and ended, and how much of the record a total kill loses."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepwatch
from stepwatch import _core
from stepwatch.drills import DRILLS, runner

RUNS = 3
STEP_SECONDS = 0.05
LOOP = f"""
import time, torch, stepwatch
while True:
    with stepwatch.step():
        time.sleep({STEP_SECONDS})
    print("step", flush=True)
"""


def time_hang(name: str) -> tuple[float, float]:
    """Seconds from the fault to the warning, and from --hang-timeout to the launcher's exit."""
    with tempfile.TemporaryDirectory() as folder:
        score = runner.run_drill(DRILLS[name], Path(folder), "gloo", runner.DEFAULT_LIMITS)
        ended_after = time.time() - score.planted_at - runner.DEFAULT_LIMITS.hang_timeout
        if not score.passed:
            sys.exit(score.output)
        return score.seconds_to_detect, ended_after


def seconds_lost(kill_after_steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        launch = ("run", f"--dir={folder}", "--standalone", "--local-addr=127.0.0.1", "--no-python")
        command = [sys.executable, "-m", "stepwatch", *launch, sys.executable, "-c", LOOP]
        launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for _ in range(kill_after_steps):
            launcher.stdout.readline()
        for pid in sorted([launcher.pid, *_core.descendants(launcher.pid)]):
            os.kill(pid, signal.SIGKILL)
        steps = kill_after_steps + len(launcher.communicate()[0].splitlines())
        return (steps - stepwatch.read(folder).ranks[0].steps) * STEP_SECONDS


def main() -> None:
    for name in ("blocked-read", "sigstop", "gil-held"):
        warned, ended = zip(*(time_hang(name) for _ in range(RUNS)), strict=True)
        print(f"{name}: named within {max(warned):.1f} s", end="; ")
        print(f"ended within {max(ended):.1f} s of --hang-timeout")
    lost = max(seconds_lost(steps) for steps in range(60, 100, 5))
    print(f"rank, launcher and monitor killed: at most {lost:.1f} s missing")


if __name__ == "__main__":
    main()
