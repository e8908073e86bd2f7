"""`stepwatch drill`: runs the drills, and prints a scorecard."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import torch

from stepwatch import adapter
from stepwatch.commands import CANNOT_RUN
from stepwatch.drills import DRILLS, runner
from stepwatch.drills.drill import Drill
from stepwatch.messages import say

_ROW = "{:<24} {:<8} {:<26} {:<6} {:<6} {:<6} {:<6} {:>9}  {}"


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    drills = [DRILLS[name] for name in arguments.names or DRILLS]
    if arguments.list:
        for drill in drills:
            print(f"{drill.name:<24} {drill.expected}")
        return 0
    try:
        adapter.ensure()
    except adapter.SetupError as error:
        say(str(error))
        return CANNOT_RUN
    # A drill sets its own limits, whatever the shell holds for real jobs.
    for name in [name for name in os.environ if name.startswith("STEPWATCH_")]:
        del os.environ[name]

    pace = runner.DEFAULT_LIMITS if arguments.default_limits else runner.QUICK
    print(
        _ROW.format("drill", "backend", "expected", "rank", "kind", "cause", "line", "detected", "")
    )
    passed = failed = skipped = 0
    for drill in [drill for drill in drills for _ in range(arguments.repeat)]:
        backend = arguments.backend or _backend_for(drill)
        if reason := _why_skipped(drill, backend, arguments.without_fault):
            print(_ROW.format(drill.name, "", drill.expected, *[""] * 5, f"skipped: {reason}"))
            skipped += 1
            continue
        folder = Path(tempfile.mkdtemp(prefix="stepwatch-"))
        score = runner.run_drill(drill, folder, backend, pace, not arguments.without_fault)
        print(_describe(score, backend), flush=True)
        passed += score.passed
        failed += not score.passed
        if score.passed:
            shutil.rmtree(score.folder)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed else 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stepwatch drill",
        description="Plant faults in small real jobs on this machine, and score the verdicts.",
    )
    parser.add_argument("names", nargs="*", metavar="DRILL", help="default: all")
    parser.add_argument("--list", action="store_true", help="name the drills and run none")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="runs of each drill")
    parser.add_argument(
        "--backend", choices=["gloo", "nccl"], help="default: nccl where each rank can have a GPU"
    )
    parser.add_argument(
        "--default-limits",
        action="store_true",
        help="wait as long as in a real job, and pause for 30 s in the healthy traps",
    )
    parser.add_argument(
        "--without-fault",
        action="store_true",
        help="run the drills about speed with their fault removed, and expect no finding",
    )
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.names if name not in DRILLS]:
        parser.error(f"there is no drill named {unknown[0]!r}; see `stepwatch drill --list`")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    if arguments.backend == "nccl" and not torch.cuda.is_available():
        parser.error("--backend nccl needs a GPU, and torch sees none")
    return arguments


def _backend_for(drill: Drill) -> str:
    has_gpus = torch.cuda.device_count() >= drill.world_size
    return "nccl" if has_gpus and not drill.needs_gloo else "gloo"


def _why_skipped(drill: Drill, backend: str, without_fault: bool) -> str | None:
    if drill.needs_gpu and backend != "nccl":
        return "it needs GPUs"
    if drill.needs_gloo and backend != "gloo":
        return "it needs Gloo"
    return "it is not about speed" if without_fault and not drill.is_about_speed else None


def _describe(score: runner.Score, backend: str) -> str:
    drill = score.drill
    checks = (
        score.right_rank,
        score.right_kind,
        score.right_cause if drill.cause else None,
        score.right_line if drill.names_line else None,
    )
    marks = [{True: "right", False: "WRONG", None: "-"}[check] for check in checks]
    seconds = "-" if score.seconds_to_detect is None else f"{score.seconds_to_detect:.1f} s"
    outcome = "pass"
    if not score.passed:
        outcome = f"FAIL (exit status {score.exit_status}); see {score.folder}"
    return _ROW.format(drill.name, backend, drill.expected, *marks, seconds, outcome)
