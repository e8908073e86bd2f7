"""Records and checkpoints on a real S3-compatible server. One module, so that it starts once."""

import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from jobs import TESTS, gist, wait_until
from object_store import KEY_ID, SECRET, running_store
from torch.distributed import checkpoint as dcp

import stepwatch
from stepwatch import CheckpointError, stopping
from stepwatch.checkpoint.remote.outbox import SUPERSEDED, close_outboxes, outbox_for
from stepwatch.checkpoint.remote.parcel import Parcel
from stepwatch.launch import Launch
from stepwatch.monitor.keeper import Keeper
from stepwatch.options import Options
from stepwatch.stops.saves import wait_for_all
from stepwatch.storage.mirror import Mirror
from stepwatch.storage.records import on_disk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed.checkpoint")

SCRIPT = "saves_to_a_store.py"
SEGMENT = TESTS / "records/version-1/attempt-1/n1-0.0001.swr"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running
        close_outboxes()


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWATCH_SPOOL", str(tmp_path / "spool-0"))
    yield server
    server.start()


@pytest.fixture
def url(store):
    return store.new_url()


def state_of(value, size=4):
    return {"weights": torch.full([size], float(value)), "note": f"value {value}"}


def committed(url):
    names = [name for name in url.walk() if name.endswith("/.metadata")]
    return sorted(int(match[1]) for name in names if (match := re.match(r"step-(\d+)", name)))


def data_file(folder):
    (name,) = [name for name in folder.entries() if name.endswith(".distcp")]
    return folder / name


def spooled(folder):
    return [file for file in folder.glob("spool-*/**/*") if file.suffix == ".distcp"]


def assert_no_credentials(*texts):
    for text in texts:
        assert KEY_ID not in text
        assert SECRET not in text


def record_text(url):
    return "".join((url / name).read_bytes().decode("latin-1") for name in url.walk())


def test_a_small_file_is_written_read_and_deleted(url):
    file = url / "stop-request"
    assert not file.exists()
    file.write_bytes(b"now")
    assert (file.exists(), file.read_bytes()) == (True, b"now")
    file.unlink()
    file.unlink(missing_ok=True)
    for action in (file.read_bytes, file.unlink):
        with pytest.raises(FileNotFoundError, match="stop-request"):
            action()


def test_an_outage_is_not_taken_for_a_missing_file(store, url):
    store.stop()
    for action in (url.exists, url.entries, url.walk):
        with pytest.raises(OSError, match="Could not connect") as raised:
            action()
        assert raised.value.__context__ is None
    with pytest.raises(stepwatch.UnreadableRecord, match="Could not connect"):
        stepwatch.read(str(url))


def test_wrong_credentials_are_named_and_not_shown(job, url):
    job.start(
        sys.executable, "-m", "stepwatch", "report", str(url), AWS_SECRET_ACCESS_KEY="hunter2"
    )
    assert job.wait() == [2]
    assert "check the credentials" in job.output
    assert "hunter2" not in job.output
    assert_no_credentials(job.output)


def test_the_reader_takes_urls(url):
    with pytest.raises(stepwatch.UnreadableRecord, match=f"no record at {url}"):
        stepwatch.read(str(url))
    (url / "attempt-1" / SEGMENT.name).write_bytes(SEGMENT.read_bytes())
    report = stepwatch.read(str(url), baseline=str(url))
    assert gist(report) == gist(stepwatch.read(SEGMENT.parents[1])) != []


def test_a_growing_segment_is_not_sent_whole_each_time(url, tmp_path):
    (tmp_path / "attempt-1").mkdir()
    first, second = (tmp_path / "attempt-1" / f"n.000{number}.swr" for number in (1, 2))
    mirror = Mirror(tmp_path, url)
    data, whole_sizes = b"", set()
    for size in [200_000, *[20_000] * 8]:
        data += os.urandom(size)
        first.write_bytes(data)
        assert mirror.is_behind()
        mirror.update()
        assert not mirror.is_behind()
        whole_sizes.add(url.entries()[first.name])
        with on_disk(url) as copy:
            assert (copy / first.name).read_bytes() == data
    assert whole_sizes == {200_000, 280_000}

    gathered = tmp_path / "gathered/copy"
    gathered.mkdir(parents=True)
    for name in url.walk():
        (gathered / name).write_bytes((url / name).read_bytes())
    with on_disk(gathered) as copy:
        assert (copy / first.name).read_bytes() == data

    second.write_bytes(b"next")
    first.unlink()
    mirror.update()
    assert url.walk() == [second.name]


def keeper_of_a_segment(url):
    keeper = Keeper(Options(dir=url), Launch("key", "n1-0", True, 0))
    (keeper.folder / "attempt-1").mkdir()
    (keeper.folder / "attempt-1" / SEGMENT.name).write_bytes(SEGMENT.read_bytes())
    return keeper


def test_attempts_with_one_key_overwrite_nothing_and_leave_no_spool(url):
    for _ in range(2):
        keeper = keeper_of_a_segment(url)
        assert stat.S_IMODE(keeper.folder.stat().st_mode) == 0o700
        assert keeper.close(60)
        assert not keeper.folder.exists()
    assert [(url / name).read_bytes() for name in url.walk()] == [SEGMENT.read_bytes()] * 2


def test_a_record_that_cannot_be_uploaded_stays_and_is_named(store, url, capsys):
    store.stop()
    keeper = keeper_of_a_segment(url)
    assert "Could not connect" in wait_until(keeper.error, "the error")
    assert not keeper.close(0.1)
    assert f"stepwatch report {keeper.folder}" in capsys.readouterr().err
    assert stepwatch.read(keeper.folder).findings
    store.start()
    assert keeper.catch_up(60)


def test_a_checkpoint_is_stock_dcp_and_leaves_nothing_behind(url, tmp_path):
    weights = torch.rand(5 << 20)  # more than one request's worth
    saved = stepwatch.Checkpointer(str(url)).save(7, {"weights": weights, "note": "hi"})
    saved.wait()
    assert saved.path.parent == url
    assert sorted(saved.path.entries()) == [".metadata", data_file(saved.path).name]
    wait_until(lambda: not spooled(tmp_path), "the spool to empty")

    ours, stock, by_path = (state_of(0, len(weights)) for _ in range(3))
    assert stepwatch.Checkpointer(str(url)).load(ours) == 7
    dcp.load(stock, checkpoint_id=str(saved.path))
    assert stepwatch.Checkpointer(tmp_path / "other").load(by_path, path=str(saved.path)) == 7
    for state in (ours, stock, by_path):
        assert torch.equal(state["weights"], weights)
        assert state["note"] == "hi"


@pytest.mark.soak
def test_a_part_too_large_for_one_request_comes_back(url):
    weights = torch.rand(40 << 20)
    checkpoints = stepwatch.Checkpointer(str(url))
    checkpoints.save(1, {"weights": weights})
    state = {"weights": torch.zeros_like(weights)}
    assert checkpoints.load(state) == 1
    assert torch.equal(state["weights"], weights)


def test_pruning_spares_milestones_pins_and_what_is_not_ours(url):
    theirs = ["step-00000000.0/.metadata", "step-00000000.0/__0_0.distcp", "notes.txt"]
    for name in theirs:
        (url / name).write_bytes(b"theirs" * 10)
    checkpoints = stepwatch.Checkpointer(str(url), keep=2, keep_every=4)
    for step in range(1, 9):
        saved = checkpoints.save(step, state_of(step))
        saved.wait()
        stepwatch.record_loss(1.0)
        if step == 1:
            theirs.append(f"{saved.path.name}/scores.json")
            (url / theirs[-1]).write_bytes(b"{}")
        if step == 2:
            stepwatch.record_loss(float("nan"))
    assert committed(url) == [0, 2, 4, 7, 8]
    files = url.walk()
    assert set(theirs) < set(files)
    assert sum(name.endswith(".distcp") for name in files) == 5


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is cut short"),
        (lambda file: file.write_bytes(b"?" + file.read_bytes()[1:]), "fails its checksum"),
    ],
)
def test_a_load_falls_back_from_damage(url, capsys, damage, named):
    with stepwatch.Checkpointer(str(url)) as checkpoints:
        checkpoints.save(1, state_of(1))
        latest = checkpoints.save(2, state_of(2))
    damage(data_file(latest.path))
    state = state_of(0)
    assert checkpoints.load(state) == 1
    assert state["weights"][0] == 1
    assert re.search(f"{named}.*FALLING BACK", capsys.readouterr().err)


def test_stock_checkpoints_load_by_path_and_are_not_overlooked(url):
    dcp.save(state_of(3), checkpoint_id=str(url / "stock"))
    checkpoints, state = stepwatch.Checkpointer(str(url)), state_of(0)
    with pytest.raises(CheckpointError, match="not under a name that Checkpointer gives"):
        checkpoints.load(state)
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        checkpoints.load(state, path=str(url / "nothing"))
    assert checkpoints.load(state, path=str(url / "stock")) == 0
    assert state["weights"][0] == 3


def test_async_save_replaces_the_checkpoint_at_its_url(url):
    futures = [stepwatch.async_save(state_of(n), checkpoint_id=str(url / "x")) for n in (1, 2)]
    assert "weights" in futures[1].result().state_dict_metadata
    assert futures[0].exception() is None
    assert len((url / "x").entries()) == 2
    state = state_of(0)
    dcp.load(state, checkpoint_id=str(url / "x"))
    assert state["weights"][0] == 2


def test_a_missing_bucket_is_an_error_and_not_a_fresh_start(store):
    checkpoints = stepwatch.Checkpointer("s3://missing/run")
    for action in (checkpoints.load, lambda state: checkpoints.save(1, state)):
        with pytest.raises(CheckpointError, match="no such bucket"):
            action(state_of(0))


def test_a_load_in_an_outage_is_an_error_and_not_a_fresh_start(store, url):
    store.stop()
    with pytest.raises(CheckpointError, match="has failed for too long"):
        stepwatch.Checkpointer(str(url), timeout="200ms").load(state_of(0))


def couriers_of_this_process():
    test, pids = os.environ["AWS_ENDPOINT_URL"].encode(), []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_courier = b"remote.courier" in (process / "cmdline").read_bytes()
            if is_courier and test + b"\0" in (process / "environ").read_bytes():
                pids.append(int(process.name))
        except OSError:
            continue
    return pids


def test_a_first_save_in_an_outage_outlasts_it_and_its_uploader(store, url):
    stepwatch.Checkpointer(str(url)).save(9, state_of(9)).wait()
    store.stop()
    checkpoints = stepwatch.Checkpointer(str(url), timeout="1s")
    saved = checkpoints.save(3, state_of(3))
    with pytest.raises(CheckpointError, match=r"is not committed.*waits in"):
        saved.wait()
    (courier,) = couriers_of_this_process()
    os.kill(courier, signal.SIGKILL)
    store.start()
    wait_until(saved.done, "the commit")
    saved.wait()
    assert stepwatch.Checkpointer(str(url)).load(state_of(0)) == 3  # saved last, so the latest


def test_the_save_before_a_stop_waits_behind_only_one(store, url, monkeypatch):
    checkpoints = stepwatch.Checkpointer(str(url), every=100)
    checkpoints.load(state_of(0))
    store.stop()
    for step in (1, 2, 3):
        checkpoints.save(step, state_of(step))
    monkeypatch.setattr(stopping, "is_stopping", lambda: True)
    checkpoints.save(4, state_of(4))
    with pytest.raises(CheckpointError, match="cannot be pickled"):  # so it displaces nothing
        checkpoints.save(5, {"bad": lambda: None})
    store.start()
    wait_for_all()
    assert committed(url) == [1, 4]


def test_async_saves_never_give_way_and_share_one_bounded_spool(store, url, tmp_path):
    store.stop()
    places = [str(url / str(n) / "model") for n in range(10)]
    futures = [stepwatch.async_save(state_of(1), checkpoint_id=place) for place in places[:9]]
    with pytest.raises(CheckpointError, match="9 earlier saves wait for their uploads"):
        stepwatch.async_save(state_of(1), checkpoint_id=places[9])
    assert len(list(tmp_path.glob("spool-0/*"))) <= 1
    store.start()
    assert [future.exception() for future in futures] == [None] * 9


def test_a_save_that_another_rank_never_joins_is_named_and_gives_way(url):
    told, ends = {}, []
    outbox = outbox_for(url, SimpleNamespace(rank=0, publish=told.__setitem__))
    first, second = (
        Parcel(outbox.spool / str(n), url / f"step-0000000{n}.{n}", n, n, n, 0, 2, 0.2)
        for n in (1, 2)
    )
    first.folder.mkdir()
    for extension in ("distcp", "manifest"):
        (first.folder / first.file_name(extension)).write_bytes(b"rank 0's")
    outbox.send(first, ends.append)
    assert "the part of rank 1 does not come" in wait_until(lambda: outbox.trouble, "the warning")
    assert ends == []
    wait_until(lambda: outbox.make_room(second, 8, 1) or ends, "the next save to take its place")
    assert ends == [SUPERSEDED]
    assert told == {"superseded/2": [[1], []]}
    assert committed(url) == []


def test_ranks_that_share_no_folder_ride_out_an_outage(job, store, url):
    record, root = url / "record", url / "checkpoints"
    job.run_by_hand(SCRIPT, "outage", str(root), STEPWATCH_DIR=record)
    job.wait_for_output("stop the store")
    store.stop()
    (job.folder / "stopped").touch()
    for rank in range(2):
        wait_until((job.folder / f"saved-{rank}").exists, "saves that the outage does not block")
    wait_until(lambda: len(spooled(job.folder)) == 2 * 3, "the superseded copies to go")
    job.wait_for_output("CANNOT UPLOAD CHECKPOINTS")
    job.wait_for_output("CANNOT WRITE THE RECORD")
    store.start()
    assert job.wait() == [0, 0]

    for rank in range(2):
        seen = json.loads((job.folder / f"seen-{rank}.json").read_text())
        assert seen["async_save"] == ["weights"]
        assert seen["done_in_outage"] == seen["superseded"] == [3, 4, 5]
        assert "a later save took its place" in seen["wait_for_superseded"]
        assert "value cannot be pickled" in seen["failure"]
        assert seen["loaded"] == [6, 32 * rank + 6]
    assert committed(root) == [1, 2, 6, 7, 9]
    assert len(root.walk()) == 5 * 3
    assert not list(job.folder.glob("spool-*/*"))
    for once in ("outrun their uploads", "have caught up", "CANNOT WRITE THE RECORD"):
        assert job.output.count(once) == 1
    assert f"checkpoints are being uploaded to {root} again" in job.output
    assert_no_credentials(job.output, record_text(record))

    report = stepwatch.read(str(record))
    assert [rank.steps for rank in report.ranks] == [9, 9]
    assert report.as_dict()["checkpoint"]["path"].startswith(f"{root}/step-")
    state = {"weights": torch.zeros(64)}
    assert stepwatch.Checkpointer(str(root)).load(state) == 9
    assert torch.equal(state["weights"], torch.arange(64.0) + 9)


def test_waiting_for_a_slow_upload_is_no_hang(job, store, url):
    with store.slow_link(1 << 20) as variables:
        arguments = TESTS / "scripts" / SCRIPT, "waits_for_a_slow_upload", str(url)
        job.start(
            sys.executable,
            *arguments,
            STEPWATCH_DIR=job.record,
            STEPWATCH_HANG_TIMEOUT=6,
            **variables,
        )
        assert job.wait() == [0]
    assert gist(job.report) == []
    assert job.report.as_dict()["checkpoint"]["step"] == 3


def test_an_exit_in_an_outage_fails_and_says_how_to_upload_the_rest(job, store, url):
    store.stop()
    assert job.start(sys.executable, TESTS / "scripts" / SCRIPT, "exits", str(url)).wait() == [1]
    command = shlex.split(re.search("run on this node: (.*)", job.output)[1])
    store.start()
    assert subprocess.run(command).returncode == 0
    state = {"weights": torch.zeros(4)}
    assert stepwatch.Checkpointer(str(url)).load(state) == 5
    assert state["weights"][0] == 5
    assert not list(job.folder.glob("spool-*/*"))


@pytest.mark.soak
def test_what_a_killed_rank_leaves_is_named_and_goes_with_the_next_commit(job, store, url):
    store.stop()
    job.start(sys.executable, TESTS / "scripts" / SCRIPT, "is_killed", str(url))
    assert job.wait() == [-signal.SIGKILL]
    (left,) = spooled(job.folder)
    assert f"NOT COMMITTED, and stays in {left.parents[1]}" in job.output
    store.start()
    stepwatch.Checkpointer(str(url)).save(6, state_of(6)).wait()
    assert not left.parents[1].exists()


def steps_printed(job):
    return int(re.findall(r"step (\d+)\.$", job.output, re.MULTILINE)[-1])


def start_steady_job(job, url):
    job.record = str(url / "record")
    # botocore's own number of tries, which users have.
    job.run(SCRIPT, "steady", str(url / "checkpoints"), AWS_MAX_ATTEMPTS=5)
    job.wait_for_output("step 50.")


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_a_minute_without_the_store_loses_nothing(job, store, url, fault):
    start_steady_job(job, url)
    getattr(store, fault)()
    before = steps_printed(job)
    time.sleep(60)
    job.wait_for_output(f"step {before + 300}.")
    store.start()
    job.wait_for_output("checkpoints are being uploaded")
    job.wait_for_output("the record is being written")
    (job.folder / "enough").touch()
    assert job.wait() == [0]

    steps = steps_printed(job)
    assert committed(url / "checkpoints") == list(range(1, steps + 1, 100))
    for step in committed(url / "checkpoints"):
        state = {"weights": torch.zeros(64)}
        stepwatch.Checkpointer(str(url / "checkpoints")).load(state, step=step)
        assert torch.equal(state["weights"], torch.arange(64.0) + step)
    assert [rank.steps for rank in job.report.ranks] == [steps, steps]
    assert [finding for finding in job.report.findings if finding.severity == "critical"] == []
    for once in ("CANNOT UPLOAD CHECKPOINTS", "CANNOT WRITE THE RECORD"):
        assert job.output.count(once) == 1
    assert not list(job.folder.glob("spool-*/*"))
    assert_no_credentials(job.output, record_text(url / "record"))


@pytest.mark.soak
def test_a_killed_node_loses_only_the_end_of_its_record(job, url):
    start_steady_job(job, url)
    job.wait_for_output("step 150.")
    job.kill()
    lost = steps_printed(job) - min(rank.steps for rank in job.report.ranks)
    print(f"{lost} steps were lost")
    assert lost <= 50  # of at least 0.1 s each
