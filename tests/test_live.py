"""What the monitor announces while the job runs, and what the script learns of it."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest

from stepwatch.monitor.announcer import Announcer
from stepwatch.monitor.board import Board, BoardReader
from stepwatch.options import Options
from stepwatch.report.model import Finding, Frame


def finding(kind, cause="compute", ranks=(), **fields):
    blank = {field.name: None for field in dataclasses.fields(Finding)}
    blank |= {name: [] for name in ("evidence", "suspects", "busiest", "stack", "hosts", "pods")}
    blank |= {"at": "", "waiting": "", "advice": "", "figures": {}, "severity": "warning"}
    named = {"id": kind, "kind": kind, "cause": cause, "ranks": list(ranks), "summary": "news"}
    return Finding(**blank | named | fields)


class Monitor:
    """An announcer on a made-up clock."""

    def __init__(self, capsys):
        self._announcer = Announcer(Options())
        self._capsys = capsys
        self._seconds = self._steps = 0
        self.standing = BoardReader(self._announcer.board.descriptor).read

    def see(self, *findings, seconds=1, steps_a_second=10):
        """Returns the lines that it said meanwhile."""
        for _ in range(seconds):
            self._seconds += 1
            self._steps += steps_a_second
            self._announcer.update(list(findings), self._seconds, int(self._steps))
        return self._capsys.readouterr().err.splitlines()


@pytest.fixture
def monitor(capsys):
    return Monitor(capsys)


@pytest.mark.parametrize(
    "kind", ["straggler", "imbalance", "slowdown", "comm_bound", "checkpoint_stall", "numerics"]
)
def test_a_finding_is_said_once_and_again_when_it_clears(monitor, kind):
    found = finding(kind, ranks=[2, 3] if kind == "straggler" else [])
    assert len(monitor.see(found, seconds=30)) == 1
    assert (monitor.see(seconds=5), monitor.standing()) == ([], [found])
    (line,) = monitor.see(seconds=300)
    assert line.startswith("stepwatch: cleared")
    assert line.endswith("2, 3 are as fast as their peers again" if found.ranks else "news")
    assert monitor.standing() == []


@pytest.mark.parametrize(("away_seconds", "steps_a_second"), [(8, 100), (600, 1 / 30)])
def test_one_that_hovers_is_said_once_however_long_a_step_takes(
    monitor, away_seconds, steps_a_second
):
    said = []
    for _ in range(20):
        said += monitor.see(finding("slowdown"), steps_a_second=steps_a_second)
        said += monitor.see(seconds=away_seconds, steps_a_second=steps_a_second)
    assert said == ["SLOWDOWN: news"]


def test_one_that_comes_back_must_stay_away_longer(monitor):
    said = []
    for _ in range(20):
        said += monitor.see(finding("slowdown")) + monitor.see(seconds=30)
    assert ["cleared" in line for line in said] == [False, True, False]


@pytest.mark.parametrize(("cause", "severity"), [("silent", "critical"), ("order", "warning")])
def test_corrupt_sums_never_clear(monitor, cause, severity):
    found = finding("collective_mismatch", cause, [1], severity=severity)
    assert monitor.see(found, seconds=5) == ["MISMATCH: news"]
    assert (monitor.see(seconds=1000), monitor.standing()) == ([], [found])


def test_a_warning_that_turns_critical_is_said_again_once(monitor):
    warning, critical = finding("numerics"), finding("numerics", severity="critical")
    said = [len(monitor.see(found, seconds=5)) for found in (warning, critical) * 2]
    assert said == [1, 1, 0, 0]


def test_a_rank_that_becomes_part_of_a_slow_node_has_not_cleared(monitor):
    monitor.see(finding("straggler", ranks=[2], id="rank"))
    node = finding("straggler", ranks=[2, 3], id="node")
    assert (monitor.see(node, seconds=60), monitor.standing()) == (["SLOW: news"], [node])
    assert monitor.see(dataclasses.replace(node, ranks=[1, 2, 3]), seconds=60) == ["SLOW: news"]


def test_a_hang_clears_nothing_and_is_withdrawn_at_once(monitor):
    slow = finding("straggler", ranks=[1])
    monitor.see(slow)
    hang = finding("rank_stalled", ranks=[1])
    assert monitor.see(hang, seconds=100, steps_a_second=0) == ["POSSIBLE HANG: news"]
    (line,) = monitor.see()
    assert "withdrawn" in line
    assert monitor.standing() == [slow]


def test_the_board_takes_any_size_and_does_not_keep_growing():
    board = Board()
    reader = BoardReader(board.descriptor)
    frame = Frame("d\udcffé.py", "main", 3)
    for count in [1, 300, 0, 2, 300, 299] * 5:
        posted = [
            finding("straggler", ranks=range(500), id=str(n), location=frame, stack=[frame])
            for n in range(count)
        ]
        board.post(posted)
        assert reader.read() == posted
        reader.read().clear()
        assert reader.read() == posted
    assert 500_000 < os.fstat(board.descriptor).st_size < 4_000_000


def test_a_monitor_that_stops_half_way_leaves_the_posting_before(monkeypatch):
    board = Board()
    write = os.pwrite
    for count in (3, 1, 1, 5, 2):
        posted = [finding("slowdown", step=step) for step in range(count)]
        board.post(posted)
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", lambda fd, text, at: write(fd, text[:-1], at))
            board.post([finding("imbalance")] * count)
        assert BoardReader(board.descriptor).read() == posted


def test_without_a_recording_there_are_none_and_torch_is_not_imported():
    code = "import sys, stepwatch.live; print(stepwatch.live.findings(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] False\n"


def test_a_script_hears_of_a_straggler_and_of_its_end_and_never_waits_for_the_monitor(job):
    job.run("heeds_findings.py", options=["--straggler-threshold=30%"])
    job.wait_for_output("heard of [[1]]")
    (monitor,) = job.live_pids("stepwatch.monitor")
    os.kill(monitor, signal.SIGSTOP)
    (job.folder / "frozen").touch()
    job.wait_for_output("compiled ")
    os.kill(monitor, signal.SIGCONT)
    assert job.wait() == [0]
    assert {"on a thread [[1]]", "in a child 0", "compiled 0.0"} <= set(job.output.splitlines())
    live = job.output.partition("the verdict")[0]
    assert live.count("SLOW since") == 1
    assert live.count("cleared: rank 1 is as fast as its peers again") == 1
