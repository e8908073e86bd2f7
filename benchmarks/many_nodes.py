"""One real judging monitor and its real TCPStore, with thousands of simulated ones reporting to it.

python benchmarks/many_nodes.py BUILD_FOLDER [NODES:STEPS...]

The simulated monitors run the real Follower, each on a connection of its own, over made-up ranks.
Those have STEPS behind them, then take a step a second, and at last one of them hangs.
"""

import ctypes
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from torch.distributed import TCPStore

from stepwatch import _core
from stepwatch.launch import Launch, Meeting
from stepwatch.monitor.follower import Follower
from stepwatch.monitor.watch import Watch
from stepwatch.options import Options

RUNS = ("128:100", "128:4000", "128:12000", "512:100", "2048:100")
RANKS_A_NODE = 8
CULPRIT = 501
MEASURED_SECONDS = 32
TICK_SECONDS = 0.1
ROW = "{:>6} {:>7} {:>8} {:>8} {:>10} {:>10} {:>12} {:>12}"


class SimulatedNode:
    """As much of _core.Node as a Follower uses."""

    def __init__(self, library, index, nodes, cadence):
        self._library, self._cadence = library, cadence
        self.handle = ctypes.c_void_p(library.MakeNode(index, nodes))
        self.sent = 0
        self.digests_sent_at = 0.0
        self.is_heard = False

    def write_bulletin(self, detail, orders_done, is_last):
        size = ctypes.c_size_t()
        data = self._library.Write(self.handle, int(detail), orders_done, ctypes.byref(size))
        self.sent += size.value
        if detail == _core.Detail.ALL and not orders_done:
            self.digests_sent_at = time.time()
        return ctypes.string_at(data, size.value)

    def receive(self, bulletin):
        self.is_heard = True

    def cadence(self):
        return self._cadence

    def count_others(self):
        return int(self.is_heard)

    def others_are_gone(self):
        return not self.is_heard

    def has_urgent_news(self):
        return False

    def start_bulletins_over(self):
        pass

    def listen(self):
        pass

    def note_refusal(self):
        pass

    def running(self):
        return {}


def simulate(build, count, steps, meeting, cadence, judge):
    library = ctypes.PyDLL(Path(build, "libstepwatch_simulated_nodes.so").absolute())
    library.MakeNode.restype = library.Write.restype = ctypes.c_void_p
    nodes = [SimulatedNode(library, index, count, cadence) for index in range(count)]
    for node in nodes:
        for _ in range(steps):
            library.Step(node.handle)
    followers = [
        Follower(node, meeting, 1 + RANKS_A_NODE * index, lambda order: None, lambda found: None)
        for index, node in enumerate(nodes)
    ]
    stepped_at, is_hung = time.time(), False
    while True:
        now = time.time()
        request = judge.recv() if judge.poll() else None
        for node in nodes if is_hung or request == "hang" or now - stepped_at >= 1 else ():
            if is_hung:
                library.Pass(node.handle, ctypes.c_double(now - stepped_at))
            elif request == "hang":
                library.HangOn(node.handle, CULPRIT)
            else:
                library.Step(node.handle)
        if is_hung or request == "hang" or now - stepped_at >= 1:
            stepped_at = now
        is_hung |= request == "hang"
        if request:
            sent = sum(node.sent for node in nodes)
            judge.send((now, sent, max(node.digests_sent_at for node in nodes)))
        for follower in followers:
            follower.tick()
        time.sleep(max(0, now + TICK_SECONDS - time.time()))


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure(build, count, steps, folder, idle_pid):
    board = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = Meeting("127.0.0.1", board.port)
    watch = Watch(Options(dir=Path(folder)), Launch("launch", "judge", False, 0))
    world_size = 1 + RANKS_A_NODE * count
    watch.node.expect(_core.Identity(0, world_size, idle_pid, "judge", []))
    watch.meet_at(meeting)
    memory_before = resident_mb()
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    settings = (build, count, steps, meeting, _core.cadence(world_size, RANKS_A_NODE), theirs)
    simulation = context.Process(target=simulate, args=settings, daemon=True)
    simulation.start()

    def tick_until(condition):
        while not condition():
            assert simulation.is_alive()
            watch.tick()
            time.sleep(TICK_SECONDS)

    def ask(request):
        pipe.send(request)
        tick_until(pipe.poll)
        return pipe.recv()

    tick_until(lambda: watch.node.count_unseen_ranks() == 0)
    (began, sent_before, _), cpu_before = ask("count"), time.process_time()
    tick_until(lambda: time.time() > began + MEASURED_SECONDS)
    hung_at, sent, _ = ask("hang")
    cpu = (time.process_time() - cpu_before) / (hung_at - began)
    found = []
    watch._announcer.listener = lambda findings: found.extend(f for f in findings if f.step > steps)
    tick_until(lambda: found)
    named_at, last_digest_at = time.time(), ask("count")[2]
    assert [(finding.kind, finding.ranks) for finding in found] == [("rank_stalled", [CULPRIT])]
    simulation.kill()
    rate = (sent - sent_before) / (hung_at - began)
    return (
        *(count, steps, f"{rate / 1e6:.2f}", f"{rate / count / 1e3:.1f}"),
        *(f"{resident_mb() - memory_before:.0f}", f"{cpu:.0%}"),
        *(f"{named_at - hung_at:.1f}", f"{named_at - last_digest_at:.1f}"),
    )


def main():
    build, *runs = sys.argv[1:]
    if runs[:1] == ["--one"]:  # in a process of its own, for the memory
        count, steps = map(int, runs[1].split(":"))
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with tempfile.TemporaryDirectory() as folder, subprocess.Popen(["sleep", "1h"]) as idle:
            try:
                print(json.dumps(measure(build, count, steps, folder, idle.pid)), flush=True)
            finally:
                idle.kill()
        os._exit(0)
    print(ROW.format("", "steps", "MB/s", "kB/s", "judge's", "judge's", "s to verdict", ""))
    print(
        ROW.format("nodes", "behind", "in all", "a node", "MB", "CPU", "from hang", "from digest")
    )
    for run in runs or RUNS:
        command = [sys.executable, __file__, build, "--one", run]
        quiet = {**os.environ, "TORCH_CPP_LOG_LEVEL": "FATAL"}
        result = subprocess.run(command, capture_output=True, text=True, env=quiet)
        if result.returncode != 0:
            sys.exit(result.stderr)
        print(ROW.format(*json.loads(result.stdout)), flush=True)


if __name__ == "__main__":
    main()
