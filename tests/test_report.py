"""The `report` command, on whole and damaged records."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import STEPWATCH, TESTS

import stepwatch


def report(*arguments):
    return subprocess.run([*STEPWATCH, "report", *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def crashed(module_job):
    assert module_job.run("loop.py", "raise").wait() == [1]
    return module_job


@pytest.fixture
def record_file(crashed, tmp_path):
    shutil.copytree(crashed.record, tmp_path / "copy")
    (path,) = tmp_path.glob("copy/attempt-1/*.swr")
    return path


def test_json_has_the_documented_fields(crashed):
    result = report(crashed.record, "--json")
    assert result.returncode == 1
    printed = json.loads(result.stdout)
    assert (printed["schema"], printed["world_size"]) == (1, 2)
    assert printed["ranks"][1].items() >= {"rank": 1, "steps": 5, "collectives": 6}.items()
    (finding,) = printed["findings"]
    expected = {
        "kind": "rank_died",
        "severity": "critical",
        "ranks": [1],
        "step": 5,
        "cause": "exception",
    }
    assert finding.items() >= expected.items()
    assert all(finding[name] for name in ("id", "summary", "evidence", "advice", "detected_at"))


def test_a_short_run_has_no_verdict_on_speed_and_loses_its_unsaved_work(crashed):
    found = stepwatch.read(crashed.record, baseline=crashed.record)
    assert (found.step, found.throughput, found.changes) == (None, None, [])
    assert sum(note.startswith("Not enough data") for note in found.notes) == 2
    assert (found.findings[0].cost, found.time.goodput) == (1, 0)
    assert found.time.lost_work > 0


def test_a_jobs_own_text_stays_text_on_the_terminal(crashed):
    shown = report(crashed.record).stdout
    assert r"raised ValueError: bad \x1b[31m[bold]sample\udcff é" in shown
    assert "\x1b" not in shown


def test_reading_imports_no_torch(crashed):
    code = "import stepwatch, sys; stepwatch.read(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, crashed.record], check=True)


def test_an_attempts_own_folder_can_be_read(record_file):
    assert stepwatch.read(record_file.parent).findings[0].ranks == [1]


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:300] + bytes(2000) + data[2300:], "is corrupt"),
        (lambda data: bytes(16) + data[16:], "is corrupt"),
    ],
)
def test_damage_is_named_and_the_verdict_survives(record_file, damage, note):
    record_file.write_bytes(damage(record_file.read_bytes()))
    result = report(record_file.parents[1])
    assert result.returncode == 1
    assert "CRASH at step 5: rank 1" in result.stdout
    assert f"{record_file.name} {note}" in result.stdout


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(b"not a record " * 99), "is corrupt"),
        (lambda path: path.write_bytes(b"STEPWTCH\2\0\0\0\xfd\xff\xff\xff"), "upgrade stepwatch"),
        (Path.unlink, "holds no record"),
        (lambda path: shutil.rmtree(path.parents[1]), "No such file or directory"),
    ],
)
def test_with_nothing_usable_it_exits_with_2_and_says_why(record_file, damage, message):
    damage(record_file)
    result = report(record_file.parents[1])
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_record_of_format_version_1_opens_whole():
    old = stepwatch.read(TESTS / "records" / "version-1")
    (finding,) = old.findings
    assert (finding.kind, finding.ranks, finding.step, finding.cause) == (
        "rank_stalled",
        [1],
        20,
        "sleep",
    )
    assert finding.location.function == "<module>"
    assert [(rank.steps, rank.collectives) for rank in old.ranks] == [(20, 21), (20, 20)]
    assert [step.step for step in old.steps(1)] == list(range(1, 20))
    assert [(transfer.bytes, transfer.samples) for transfer in old.transfers] == [(16, 19)]
    assert old.throughput.tokens_per_second == pytest.approx(1000 / old.step.seconds)
    assert not any("corrupt" in note or "truncated" in note for note in old.notes)
