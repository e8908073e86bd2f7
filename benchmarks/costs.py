"""Each speed drill's stated cost, beside the gain measured when its fault is removed.

python benchmarks/costs.py [DRILL...]
"""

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


def compare(drill: Drill) -> str:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        faulty = runner.run_drill(drill, Path(first), "gloo")
        healthy = runner.run_drill(drill, Path(second), "gloo", has_fault=False)
        since = max(WARM_UP_STEPS, faulty.planted_step or 0)
        gain = 1 - step_seconds(healthy, since) / step_seconds(faulty, since)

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
    names = sys.argv[1:] or [name for name, drill in DRILLS.items() if drill.is_about_speed]
    print(ROW.format("drill", "finding", "stated", "measured", "ratio", ""))
    for name in names:
        print(compare(DRILLS[name]), flush=True)


if __name__ == "__main__":
    main()
