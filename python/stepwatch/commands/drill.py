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

_ROW = "{:<23} {:<8} {:<20} {:<6} {:<6} {:<6} {:>9}  {}"


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    drills = [DRILLS[name] for name in arguments.names or DRILLS]
    if arguments.list:
        for drill in drills:
            print(f"{drill.name:<23} {drill.kind or 'healthy'}")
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
    print(_ROW.format("drill", "backend", "expected", "rank", "kind", "line", "detected", ""))
    passed = failed = skipped = 0
    for drill in [drill for drill in drills for _ in range(arguments.repeat)]:
        backend = arguments.backend or _backend_for(drill)
        if drill.needs_gpu and backend != "nccl":
            print(_ROW.format(drill.name, "", drill.kind, *[""] * 4, "skipped: it needs GPUs"))
            skipped += 1
            continue
        score = runner.run_drill(drill, Path(tempfile.mkdtemp(prefix="stepwatch-")), backend, pace)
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
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.names if name not in DRILLS]:
        parser.error(f"there is no drill named {unknown[0]!r}; see `stepwatch drill --list`")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    if arguments.backend == "nccl" and not torch.cuda.is_available():
        parser.error("--backend nccl needs a GPU, and torch sees none")
    return arguments


def _backend_for(drill: Drill) -> str:
    return "nccl" if torch.cuda.device_count() >= drill.world_size else "gloo"


def _describe(score: runner.Score, backend: str) -> str:
    drill = score.drill
    marks = [
        "right" if ok else "WRONG" for ok in (score.right_rank, score.right_kind, score.right_line)
    ]
    if not drill.names_line:
        marks[2] = "-"
    seconds = "-" if score.seconds_to_detect is None else f"{score.seconds_to_detect:.1f} s"
    outcome = "pass"
    if not score.passed:
        outcome = f"FAIL (exit status {score.exit_status}); see {score.folder}"
    return _ROW.format(drill.name, backend, drill.kind or "healthy", *marks, seconds, outcome)
