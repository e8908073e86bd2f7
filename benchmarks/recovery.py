"""Real jobs of several nodes: the time to recover, the record lost, and what a monitor costs."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cluster import Cluster

RUNS = 3
MEASURED_SECONDS = 40


def seconds_to_train_again(cluster, rendezvous):
    cluster.run("hangs_once", "--hang-timeout=5", "--max-restarts=1", rendezvous=rendezvous)
    judge = cluster.begin()
    assert cluster.wait() == [0, 0, 0], cluster.output
    resumed_at = float(re.findall(r"step 4 ended at (\S+)", judge.output)[1])
    return resumed_at - json.loads((cluster.folder / "planted-1.json").read_text())["time"]


def seconds_lost(cluster, index, has_own_record):
    """Of the steps that the dead node's rank is known to have taken."""
    cluster.run("no_fault")
    cluster.begin().wait_for_output("training")
    time.sleep(3 + time.time() % 2)
    dead = cluster.nodes[index]
    cluster.power_off(dead)
    cluster.wait()
    report = cluster.read([node for node in cluster.nodes if has_own_record or node is not dead])
    lines = (cluster.folder / f"steps-{index}").read_text().splitlines()
    times = [float(line.split()[1]) for line in lines]
    return max(0, times[-1] - times[min(report.ranks[index].steps, len(times)) - 1])


def shares_of_a_core(cluster):
    def cpu_seconds(node):
        (pid,) = node.live_pids("stepwatch.monitor")
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    cluster.run("many_collectives", ranks=16, nodes=2)
    cluster.begin().wait_for_output("training")
    before = [cpu_seconds(node) for node in cluster.nodes]
    time.sleep(MEASURED_SECONDS)
    after = [cpu_seconds(node) for node in cluster.nodes]
    return [(end - start) / MEASURED_SECONDS for start, end in zip(before, after, strict=True)]


def once(measure, *arguments):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        return measure(cluster, *arguments)


def main():
    judge, other = once(shares_of_a_core)
    print(f"a monitor of 8 ranks uses {other:.1%} of a core, and the judge {judge:.1%}", flush=True)
    for rendezvous in ("static", "c10d"):
        seconds = max(once(seconds_to_train_again, rendezvous) for _ in range(RUNS))
        print(f"{rendezvous}: from the hang to the next step, {seconds:.1f} s", flush=True)
    for what, *case in (("a node dies with its record", 2, False), ("the judge dies", 0, True)):
        seconds = max(once(seconds_lost, *case) for _ in range(RUNS))
        print(f"{what}: at most {seconds:.1f} s missing", flush=True)


if __name__ == "__main__":
    main()
