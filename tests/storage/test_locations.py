"""What needs no store: URLs, credentials, mounts, tails and the choice of saves that give way."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from stepwatch.checkpoint.remote.backlog import choose_superseded
from stepwatch.checkpoint.remote.parcel import Parcel, Retention
from stepwatch.children import child_environment
from stepwatch.storage import mounts
from stepwatch.storage.credentials import scrub
from stepwatch.storage.location import Url, parse_location


def test_a_url_joins_and_comes_back_from_its_text():
    url = parse_location("S3://bucket/run/") / "exclude.txt"
    assert (str(url), url.name) == ("s3://bucket/run/exclude.txt", "exclude.txt")
    assert parse_location(str(url)) == url
    assert url.parent.parent.parent == Url("s3://bucket")
    assert parse_location("file:///data/run") == Path("/data/run")


@pytest.mark.parametrize(
    "text",
    [
        "s3://id:hunter2@bucket/run",
        "s3://id:hunter2/more@bucket/run",
        "s3://hunter2@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hunter2",
        "sftp://me:hunter2@127.0.0.1/run",
        "simplecache::s3://id:hunter2@bucket/run",
        "nonsense://id:hunter2@bucket/run",
        Path("s3://id:hunter2@bucket/run"),
    ],
)
def test_a_url_with_a_credential_is_refused_and_not_quoted(text):
    with pytest.raises(ValueError, match="URL") as raised:
        parse_location(text)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("s4://bucket", "no driver for s4"), ("s3://", "names no place"), ("memory://x", "ends with")],
)
def test_a_url_that_cannot_work_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_location(text)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install adlfs"):
        parse_location("abfs://container@account/run")


def test_a_plain_folder_imports_nothing_of_fsspec():
    record = Path(__file__).parents[1] / "records/version-1"
    code = (
        "import sys, stepwatch, stepwatch.monitor.keeper, stepwatch.checkpoint.remote.outbox; "
        f"stepwatch.read({str(record)!r}); sys.exit('fsspec' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ('to "http://127.0.0.1/b/k?sv=1&sig=hunter2" failed', "hunter2"),
        ("the key AKIAABCDEFGHIJKLMNOP is unknown", "ABCDEFGHIJKLMNOP"),
        ("AWS4-HMAC-SHA256 Credential=hunter2/2030/s3, Signature=0", "hunter2"),
        ("<AWSAccessKeyId>hunter2</AWSAccessKeyId>", "hunter2"),
        ("{'secret': 'hunter2'}", "hunter2"),
        ("Authorization: Bearer hunter2", "hunter2"),
        ("the proxy http://me:hunter2@127.0.0.1 failed", "hunter2"),
        ("bad value from/the+variable", "from/the+variable"),
        ("bad value from%2Fthe%2Bvariable", "from%2Fthe"),
    ],
)
def test_secrets_are_scrubbed(monkeypatch, text, secret):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "from/the+variable")
    assert secret not in scrub(text)
    assert scrub(text).startswith(text[:4])


def test_plain_text_is_not_scrubbed(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = "s3://bucket/tokens: false start, the key model.token is missing. Why?"
    assert scrub(text) == text


MOUNTS = r"""
1 0 0:1 / / rw - {root} none rw
2 1 0:2 / /dev/shm rw shared:2 - tmpfs shm rw
3 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/work /work rw - ext4 /dev/sda1 rw
4 3 0:3 / /work/my\040volume rw - nfs4 server:/export rw
5 1 0:4 / /covered rw - tmpfs none rw
6 5 8:2 / /covered rw - xfs /dev/sda2 rw
7 1 8:1 /slurm/n1/77/.77/_tmp /scratch rw - ext4 /dev/sda1 rw
"""


@pytest.mark.parametrize(
    ("root", "folder", "why"),
    [
        ("ext4", "/runs/7", None),
        ("ext4", "/dev/shm/run", "in memory"),
        ("ext4", "/workspace", None),
        ("ext4", "/scratch/run", "with the job"),
        ("overlay", "/runs/7", "with the container"),
        ("overlay", "/work/run", "emptyDir"),
        ("overlay", "/work/my volume/run", None),
        ("overlay", "/covered/run", None),
    ],
)
def test_only_folders_that_vanish_are_said_to(tmp_path, monkeypatch, root, folder, why):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    table = tmp_path / "mountinfo"
    table.write_text(MOUNTS.format(root=root).lstrip())
    said = mounts.why_it_vanishes(Path(folder), table)
    assert why in said if why else said == ""


def test_the_warning_comes_once(capsys):
    if not mounts.is_in_memory(Path("/dev/shm")):
        pytest.skip("/dev/shm is no tmpfs here")
    for _ in range(2):
        mounts.warn_if_it_vanishes(Path("/dev/shm/never-made"), "the record")
    assert capsys.readouterr().err.count("will vanish") == 1


@pytest.mark.parametrize(
    ("retention", "backlog", "pins", "superseded"),
    [
        (Retention(), 8, [], []),
        (Retention(), 3, [], [1, 2, 3]),
        (Retention(), 1, [], [1, 2, 3, 4, 5]),
        (Retention(keep=2), 8, [], [1, 2, 3, 4]),
        (Retention(keep=1, keep_every=2), 8, [1], [3, 5]),
        (Retention(keep=1, keep_every=2), 3, [1], [3, 5, 2]),
    ],
)
def test_the_saves_that_matter_least_give_way(retention, backlog, pins, superseded):
    *waiting, new = [Parcel(Path(), Url(""), n, n, n, 0, 1, 1, retention) for n in range(1, 7)]
    assert [each.step for each in choose_superseded(waiting, new, backlog, pins)] == superseded


def test_a_save_under_a_name_of_its_own_neither_gives_way_nor_displaces():
    named, numbered, *new = [
        Parcel(Path(), Url(""), token, serial, token, 0, 1, 1, Retention(keep=1))
        for token, serial in enumerate([0, 1, 2, 0])
    ]
    assert choose_superseded([named, numbered], new[0], 1, []) == [numbered]
    assert choose_superseded([named, numbered], new[1], 1, []) == []


def test_children_find_credentials_that_were_named_from_the_jobs_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    assert child_environment()["AWS_SHARED_CREDENTIALS_FILE"] == str(tmp_path / "keys")
