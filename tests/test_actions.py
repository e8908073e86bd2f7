"""The monitor's decisions to evict, its command for findings, and the request to stop."""

import dataclasses
import json
from pathlib import Path

import pytest
from jobs import PATIENCE_SECONDS, wait_until

import stepwatch
from stepwatch.monitor import eviction
from stepwatch.monitor.notifier import Notifier
from stepwatch.options import Options
from stepwatch.stops.request_file import Answer, Inbox

BLANK = stepwatch.Finding(**{field.name: None for field in dataclasses.fields(stepwatch.Finding)})


def slow(host="b", ranks=(2, 3), cause="compute", **more):
    fields = {"id": f"straggler-{ranks[0]}", "kind": "straggler", "cause": cause, **more}
    return dataclasses.replace(BLANK, hosts=[host], ranks=list(ranks), **fields)


def test_a_straggler_lasts_only_without_a_break_and_while_the_job_moves():
    persistence, finding = eviction.Persistence(30), slow()
    assert persistence.lasting([finding], now=0, steps=0) == []
    assert persistence.lasting([], now=20, steps=20) == []
    assert persistence.lasting([finding], now=40, steps=40) == []
    assert persistence.lasting([finding], now=69, steps=69) == []
    assert persistence.lasting([finding], now=70, steps=41) == []
    assert persistence.lasting([finding], now=70, steps=70) == [finding]
    assert persistence.lasting([slow(kind="rank_stalled"), finding], now=80, steps=80) == []


@pytest.mark.parametrize(
    ("finding", "slow_hosts", "hosts", "why"),
    [
        (slow(cause="data"), "b", "ab", "would follow the job"),
        (slow(cause="gc"), "b", "ab", "would follow the job"),
        (slow(), "b", "b", "no other host"),
        (slow(), "bc", "abc", "most hosts"),
        (slow("a", [0]), "a", "ab", "only rank 0"),
    ],
)
def test_a_host_that_may_be_healthy_is_spared(finding, slow_hosts, hosts, why):
    with pytest.raises(eviction.Spared, match=why):
        eviction.check_blame(finding, set(slow_hosts), set(hosts), shares_host=True)


def test_hosts_accumulate_unless_the_slowness_moves_with_the_ranks(tmp_path):
    eviction.exclude(tmp_path, slow("b"))
    eviction.exclude(tmp_path, slow("c", [5]))
    with pytest.raises(eviction.Spared, match="the same ranks were slow on b"):
        eviction.exclude(tmp_path, slow("d"))
    with pytest.raises(eviction.Spared, match="already"):
        eviction.exclude(tmp_path, slow("c", [7]))
    assert (tmp_path / "exclude.txt").read_text() == "b,c\n"


def test_each_finding_reaches_the_command_once_and_only_as_input(tmp_path):
    notifier = Notifier("cat >> got", str(tmp_path), PATIENCE_SECONDS)
    finding = slow(summary="$(touch run) '; touch run; ' \udcff")
    notifier.notify([finding])
    notifier.notify([finding])
    notifier.close(PATIENCE_SECONDS)
    assert json.loads((tmp_path / "got").read_text()) == dataclasses.asdict(finding)
    assert [path.name for path in tmp_path.iterdir()] == ["got"]


def test_a_command_that_hangs_is_killed_with_its_children_and_holds_up_no_other(tmp_path, capsys):
    command = "grep -q straggler-2 && exit 3; sleep 3600 & echo $! > part; mv part child; wait"
    notifier = Notifier(command, str(tmp_path), patience=3600)
    notifier.notify([slow(ranks=[1]), slow(ranks=[2])])
    wait_until((tmp_path / "child").exists, "the command")
    said = []

    def has_said(text):
        said.append(capsys.readouterr().err)
        return text in "".join(said)

    wait_until(lambda: has_said("straggler-2, ended with status 3"), "the failure")
    notifier.close(0)
    wait_until(lambda: has_said("straggler-1, was killed"), "the kill")
    child = Path("/proc", (tmp_path / "child").read_text().strip(), "cwd")
    wait_until(lambda: not child.exists(), "its child to end")


def test_only_a_request_that_is_new_to_the_monitor_is_taken(tmp_path):
    file, taken = tmp_path / "stop-request", []
    file.write_text("stop old")
    inbox = Inbox(tmp_path, lambda: taken.append(file.read_text()) or Answer.TAKEN)
    for text in ("stop old", "stop old", "pending\n", "stop new"):
        file.write_text(text)
        inbox.look()
    inbox.look()
    assert (taken, file.read_text()) == (["stop new"], "taken\n")


@pytest.mark.parametrize(
    ("given", "remedy"),
    [({"on_straggler": "kill"}, "try warn or evict"), ({"on_finding": " "}, "try 'cat")],
)
def test_bad_options_name_the_remedy(given, remedy):
    with pytest.raises(ValueError, match=remedy):
        Options.resolve(given)
