"""`make demo`: trains with two planted faults, and checks that stepwatch names both."""

import subprocess
import sys
from pathlib import Path

import stepwatch

RECORD = "stepwatch-runs/demo"
SCRIPT = Path(__file__).with_name("train_transformer.py")


def show_and_run(*arguments: str) -> None:
    print(f"\n$ stepwatch {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "stepwatch", *arguments], check=False)


def main() -> int:
    print("Rank 1 will turn slow at step 40, and rank 2 will hang at step 120.")
    launch = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4")
    show_and_run("run", f"--dir={RECORD}", "--hang-timeout=15s", *launch, str(SCRIPT), "--faults")
    show_and_run("report", RECORD)
    named = [(finding.kind, finding.ranks) for finding in stepwatch.read(RECORD).findings]
    if named != [("rank_stalled", [2]), ("straggler", [1])]:
        print(f"\nThe demo failed: stepwatch found {named}.")
        return 1
    print("\nstepwatch named both planted faults.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
