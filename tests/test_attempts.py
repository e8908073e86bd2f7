"""The report on a run of many attempts, and the hosts that keep turning up."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
from made_records import attempt, write

import stepwatch
from stepwatch.commands.report import main
from stepwatch.report import reading
from stepwatch.report.history import Attempt
from stepwatch.report.recurring_hosts import Trial, recurring_hosts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    top = tmp_path_factory.mktemp("runs")
    job = {"job": "41\x1b[2J"}
    write(
        attempt(top / "old", -9000, "crash", "n2", hosts=["n2", "n5", "n6"]),
        attempt(top / "new", 0, "crash", "n2", steps=30, saved=19, **job),
        attempt(top / "new", 100, "exit", "n1", resumed=19, steps=4, **job),
        attempt(top / "new", 200, "vanish", resumed=19, steps=8, saved=25, **job),
        attempt(top / "new", 300, resumed=25, **job),
    )
    return top


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "new", tmp_path / "run")


def printed(capsys, *arguments):
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_each_attempt_has_its_cause_and_lost_work(run, capsys):
    report = stepwatch.read(run)
    assert (report.attempt, report.findings) == (4, [])
    fields = ("attempt", "ending", "steps", "checkpoint_step", "lost_steps")
    expected = [
        (1, "rank_died", 30, 19, 10),
        (2, "rank_died", 4, 19, 4),
        (3, "unknown", 8, 25, 2),
        (4, "finished", 10, 25, 0),
    ]
    assert [tuple(getattr(one, name) for name in fields) for one in report.attempts] == expected
    assert [one.lost_seconds > 0 for one in report.attempts] == [True, True, True, False]
    listed = json.loads(printed(capsys, run, "--json"))["attempts"]
    assert [tuple(one[name] for name in fields) for one in listed] == expected

    shown = printed(capsys, run)
    assert (
        "Earlier attempts:\n  1  rank_died/crash at step 30: rank 1 (n2) crashed with SIGSEGV; "
        "lost 10 steps ("
    ) in shown
    assert ") since the checkpoint of step 25\n" in shown


def test_an_attempt_has_the_same_outcome_listed_as_shown(run):
    listed = stepwatch.read(run).attempts
    for number in (1, 2, 3):
        shown = stepwatch.read(run, number)
        assert (shown.attempts, shown.findings) == (listed, listed[number - 1].findings)
    with pytest.raises(stepwatch.UnreadableRecord, match="it holds attempts from 1 to 4"):
        stepwatch.read(run, 5)


def test_an_attempt_that_may_be_running_has_lost_nothing_yet(run):
    shutil.rmtree(run / "attempt-4")
    latest = stepwatch.read(run).attempts[-1]
    assert (latest.ending, latest.lost_steps, latest.lost_seconds) == ("unknown", None, None)


def test_the_job_and_pods_are_shown_as_text(run, capsys):
    shown = printed(capsys, run, "--attempt", 1)
    assert "  job       41\\x1b[2J, pod pod-1\n" in shown
    assert "Job 41\\x1b[2J, 3 of 3 ranks on 3 hosts" in shown
    assert "Other attempts:" in shown


def test_an_unreadable_attempt_is_a_line_unless_it_is_the_one_to_show(run, capsys):
    for path in (run / "attempt-1").glob("*.swr"):
        path.write_bytes(b"not a record " * 9)
    for path in (run / "attempt-2").glob("*.swr"):
        path.unlink()
    shown = printed(capsys, run)
    assert "  1  unreadable: n1-0.0001.swr is corrupt" in shown
    assert "  2  unreadable: there is no .swr file" in shown
    (run / "attempt-5").mkdir()
    with pytest.raises(stepwatch.UnreadableRecord, match=r"attempt 5 .*--attempt shows another"):
        stepwatch.read(run)


def test_a_host_is_named_across_runs(runs, capsys):
    assert stepwatch.read(runs / "new", history=runs / "new").recurring_hosts == []
    for report in (stepwatch.read(runs / "new", history=[runs]), stepwatch.read(runs)):
        (named,) = report.recurring_hosts
        assert (named.host, named.out_of, report.attempt) == ("n2", 2, 4)
        where = [(fault.run, fault.attempt) for fault in named.faults]
        assert where == [(str(runs / "old"), 1), (str(runs / "new"), 1)]
    assert f"2 different runs here. This is the latest, {runs / 'new'}" in printed(capsys, runs)
    shown = printed(capsys, runs / "new", "--history", runs / "old")
    assert "  n2: the culprit in 2 of its 2 attempts with a machine's fault, over 2 runs" in shown
    with pytest.raises(stepwatch.UnreadableRecord, match="the history: cannot read"):
        stepwatch.read(runs, history=runs / "typo")


def test_many_attempts_stay_few_lines_and_bounded_work(tmp_path, capsys, monkeypatch):
    write(*(attempt(tmp_path, 60 * n, "exit", "n1", hosts=["n1"]) for n in range(40)))
    lines = printed(capsys, tmp_path).partition("Earlier attempts:\n")[2].splitlines()
    assert lines[0] == "  19 older, which --json lists: 19 rank_died/exit"
    assert [int(line.split()[0]) for line in lines[1:21]] == list(range(20, 40))
    monkeypatch.setattr(reading, "MOST_RANKS_JUDGED", 9)
    report = stepwatch.read(tmp_path)
    assert [one.ending for one in report.attempts] == ["unread"] * 30 + ["rank_died"] * 10
    assert "The 30 oldest attempts were not judged" in report.notes[-1]


def named_after(culprits, hosts, kind="rank_died", cause="crash", **fields):
    """`culprits` has the hosts that each attempt's finding names."""
    trials = []
    for number, blamed in enumerate(culprits):
        usual = {"id": number, "severity": "critical", "is_about_speed": kind == "straggler"}
        finding = SimpleNamespace(kind=kind, cause=cause, ranks=[0], hosts=blamed, **usual | fields)
        trials.append(Trial("run", Attempt(number, kind, "", findings=[finding]), set(hosts)))
    return [entry.host for entry in recurring_hosts(trials)]


def test_thin_evidence_names_no_host():
    twice = [["a"], ["a"]]
    assert named_after(twice, "abc") == ["a"]
    assert named_after(twice, "abc", "straggler", "compute", severity="warning", id=0) == ["a"]
    assert not named_after(twice[:1], "abc")
    assert not named_after(twice, "a")
    assert not named_after([["a", "b"]] * 5, "abc")
    assert not named_after([*twice, ["b"]], "abc")
    assert not named_after(twice, "abc", id="the same rank at the same step")
    assert not named_after(twice, "abc", "rank_stalled", "io", severity="warning")
    assert not named_after(twice, "abc", "collective_mismatch", "size")
    for cause in ("exception", "exit", "oom"):
        assert not named_after(twice, "abc", cause=cause)


@pytest.mark.parametrize("size", [4, 200])
def test_a_bad_host_stands_out_from_random_faults_and_others_seldom_do(size):
    hosts = [f"h{number}" for number in range(size)]
    false_alarms = 0
    for seed in range(20):
        rng = random.Random(seed)
        faults = [[rng.choice(hosts)] for _ in range(100)]
        false_alarms += bool(named_after(faults, hosts))
        assert named_after(faults + [["h1"]] * 50, hosts)[0] == "h1"
    assert false_alarms <= 2
