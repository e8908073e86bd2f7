"""Each speed drill's stated cost, beside the gain measured when its fault is removed.

python benchmarks/costs.py [--runs N] [DRILL...]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import stepwatch
from stepwatch.drills import DRILLS, runner
from stepwatch.drills.drill import Drill

WARM_UP_STEPS = 3
ROW = "{:<24} {:<21} {:>7} {:>9} {:>6}  {}"


def step_seconds(score: runner.Score, since: int) -> float:
    if score.exit_status != 0:
        sys.exit(score.output)
    steps = stepwatch.read(score.folder / "record").steps(0)
    return statistics.fmean(step.seconds for step in steps if step.step >= since)


def run_pair(drill: Drill) -> tuple[float, int, runner.Score, runner.Score]:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        faulty = runner.run_drill(drill, Path(first), "gloo")
        healthy = runner.run_drill(drill, Path(second), "gloo", has_fault=False)
        since = max(WARM_UP_STEPS, faulty.planted_step or 0)
        gain = 1 - step_seconds(healthy, since) / step_seconds(faulty, since)
    return gain, since, faulty, healthy


def compare(drill: Drill, runs: int) -> str:
    """Of the pair with the median gain, since one hiccup of the machine shifts a gain by points."""
    pairs = sorted((run_pair(drill) for _ in range(runs)), key=lambda pair: pair[0])
    gain, since, faulty, healthy = pairs[runs // 2]

    found = next(
        (f for f in faulty.findings if (f.kind, f.cause) == (drill.kind, drill.cause)), None
    )
    remarks = [
        f"{when}: {[f'{f.kind}/{f.cause} {f.ranks}' for f in score.findings]}"
        for when, score in (("WRONG with the fault", faulty), ("WRONG without it", healthy))
        if not score.passed
    ]
    if found and found.step is not None and since > WARM_UP_STEPS:
        remarks.insert(0, f"dated {found.step - since:+d} steps from step {since}")
    stated = ratio = "-"
    if found and found.cost is not None:
        stated, ratio = f"{found.cost:.1%}", f"{found.cost / gain:.2f}"
    return ROW.format(drill.name, drill.expected, stated, f"{gain:.1%}", ratio, "; ".join(remarks))


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("drills", nargs="*")
    arguments = parser.parse_args()
    names = arguments.drills or [name for name, drill in DRILLS.items() if drill.is_about_speed]
    print(ROW.format("drill", "finding", "stated", "measured", "ratio", ""))
    for name in names:
        print(compare(DRILLS[name], arguments.runs), flush=True)


if __name__ == "__main__":
    main()
