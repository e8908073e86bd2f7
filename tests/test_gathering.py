"""The reader, on files gathered from several nodes in the ways that people gather them."""

import gzip
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
import zipfile

import pytest
from jobs import TESTS
from made_records import HOSTS, attempt, write

import stepwatch
from stepwatch.commands.report import main
from stepwatch.report import gathering, unpacking


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    """n4 took n3's place after the first attempt, so its attempt-1 is the others' attempt-2."""
    top = tmp_path_factory.mktemp("disks")
    folder = top / "{host}" / "run"
    skews = {"n2": 400, "n4": -400}
    write(
        attempt(folder, 0, "crash", "n3", skews=skews),
        attempt(folder, 60, "crash", "n4", skews=skews, hosts=["n1", "n2", "n4"], steps=7),
    )
    return top


@pytest.fixture
def nodes(disks, tmp_path):
    shutil.copytree(disks, tmp_path / "nodes")
    return [tmp_path / "nodes" / host for host in [*HOSTS, "n4"]]


def assert_whole(places, notes=()):
    report = stepwatch.read(places)
    assert [(rank.host, rank.steps) for rank in report.ranks] == [("n1", 7), ("n2", 7), ("n4", 7)]
    endings = [(one.attempt, one.findings[0].hosts) for one in report.attempts]
    assert endings == [(1, ["n3"]), (2, ["n4"])]
    odd = [note for note in report.notes if not note.startswith(("Not enough", "This is attempt"))]
    assert len(odd) == len(notes), odd
    assert all(words in note for words, note in zip(notes, odd, strict=True)), odd


def pack(folder, kind):
    archive = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return archive


def add(tar, name, data=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    for field, value in fields.items():
        setattr(member, field, value)
    tar.addfile(member, io.BytesIO(data))


def test_folders_are_merged_one_by_one_or_from_above(nodes):
    assert_whole(nodes)
    assert_whole(nodes[0].parent)
    assert_whole([*nodes, nodes[0].parent, *nodes[1].rglob("*.swr")])


def test_directories_copied_over_each_other_are_sorted_out(nodes, tmp_path):
    for node in nodes:
        shutil.copytree(node / "run", tmp_path / "all", dirs_exist_ok=True)
    assert_whole(tmp_path / "all")


def test_files_need_neither_their_folders_nor_their_names(nodes, tmp_path):
    (tmp_path / "heap").mkdir()
    names = ["é 1.SWR", os.fsdecode(b"\xff.swr"), "a.swr.1", "b (copy).swr", "c\n.swr", "d.Swr~"]
    for path, name in zip(list(nodes[0].parent.rglob("*.swr")), names, strict=True):
        path.rename(tmp_path / "heap" / name)
    assert_whole(tmp_path / "heap")
    paths = enumerate(list((tmp_path / "heap").iterdir()))
    assert_whole([path.rename(tmp_path / str(number)) for number, path in paths])


def test_archives_are_opened_wherever_they_lie(nodes, tmp_path):
    archives = list(map(pack, nodes, ("gztar", "zip", "xztar", "bztar")))
    assert_whole(archives)
    assert_whole(nodes[0].parent)
    outer = pack(nodes[0].parent, "tar")
    assert_whole(shutil.move(outer, tmp_path / "no suffix"))


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd program")
def test_zstd_and_files_compressed_one_by_one_are_opened(nodes):
    subprocess.run(["zstd", "-q", "--rm", pack(nodes[0], "tar")], check=True)
    for path in list(nodes[1].rglob("*.swr")):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert_whole(nodes[0].parent)


def test_the_best_copy_of_a_file_is_used(nodes):
    top = nodes[0].parent
    for name in ("a-older", "z-older"):
        shutil.copytree(nodes[3], top / name)
        (path,) = (top / name).rglob("*.swr")
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    shutil.copytree(nodes[3], top / "a-corrupt")
    (path,) = (top / "a-corrupt").rglob("*.swr")
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    assert_whole(top)


def test_litter_and_links_change_nothing(nodes, tmp_path):
    folder = nodes[0] / "run" / "attempt-2"
    for name in ("._n1-0.0001.swr", "._all.zip", "n1-0.0001.swr.md5", "model.pth.tar"):
        (folder / name).write_text("litter")
    (folder / "loop").symlink_to(nodes[0])
    (folder / "itself").symlink_to("itself")
    (folder.parent / "a-latest").symlink_to(folder.name)
    shutil.copytree(TESTS / "records" / "version-1", tmp_path / "unrelated")
    (folder / "up").symlink_to(tmp_path)
    folder.rename(folder.with_name("ATTEMPT-2"))
    assert_whole(nodes[0].parent)


def test_files_that_cannot_be_read_are_notes(nodes):
    os.mkfifo(nodes[0] / "run" / "attempt-2" / "pipe.swr")
    (nodes[0] / "half.zip").write_bytes(b"PK\3\4 and no more")
    with tarfile.open(nodes[1] / "bucket.tar", "w") as tar:
        add(tar, "n2.0001.swr.tail", bytes(8))
    notes = ["pipe.swr cannot be read", "half.zip is damaged", "tail holds a node's last moments"]
    assert_whole(nodes, notes)


def test_what_precedes_the_cut_in_an_archive_is_used(nodes, tmp_path):
    with tarfile.open(tmp_path / "cut.tar", "w") as tar:
        tar.add(nodes[0].parent, "nodes")
        add(tar, "last.swr.part", bytes(100_000))
    os.truncate(tmp_path / "cut.tar", (tmp_path / "cut.tar").stat().st_size - 50_000)
    assert_whole(tmp_path / "cut.tar", ["cut.tar is damaged"])


def test_only_records_are_unpacked_and_never_where_an_archive_says(nodes, tmp_path, monkeypatch):
    scratch = tmp_path / "deep" / "scratch"
    scratch.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    record = next(nodes[0].rglob("*.swr")).read_bytes()
    with tarfile.open(tmp_path / "odd.tar", "w") as tar:
        add(tar, "out", type=tarfile.SYMTYPE, linkname=str(tmp_path))
        add(tar, "link.swr", type=tarfile.SYMTYPE, linkname=str(tmp_path / "odd.tar"))
        add(tar, "run.sh", b"exit 1", mode=0o755)
        for name in ("../../up.swr", f"{tmp_path}/absolute.swr", "out/through.swr"):
            add(tar, name, record, mode=0o4755)
    before = set(tmp_path.rglob("*"))
    with gathering.gather([tmp_path / "odd.tar"]):
        new = [path for path in set(tmp_path.rglob("*")) - before if not path.is_dir()]
        assert [path.read_bytes() for path in new] == [record] * 3
        assert all(path.parents[1] == scratch and not path.stat().st_mode & 0o7111 for path in new)
    assert set(tmp_path.rglob("*")) == before


def test_an_archive_that_declares_too_much_is_refused_unread(tmp_path):
    member = tarfile.TarInfo("data.bin")
    member.size = 1 << 40
    (tmp_path / "huge.tgz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(stepwatch.UnreadableRecord, match=r"over 64 GiB.*unpack it first"):
        stepwatch.read(tmp_path)


def test_a_file_that_declares_no_size_is_stopped_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_UNPACKED_BYTES", 1 << 20)
    (tmp_path / "a.swr.gz").write_bytes(gzip.compress(b"STEPWTCH" + bytes(2 << 20)))
    with pytest.raises(stepwatch.UnreadableRecord, match="unpack it first"):
        stepwatch.read(tmp_path)


def test_too_many_files_and_too_deep_archives_are_refused(nodes, tmp_path, monkeypatch):
    data = b""
    for _ in range(6):
        with zipfile.ZipFile(tmp_path / "deep.zip", "w") as archive:
            archive.writestr("inner.zip", data)
        data = (tmp_path / "deep.zip").read_bytes()
    with pytest.raises(stepwatch.UnreadableRecord, match="lies in 4 other archives"):
        stepwatch.read(tmp_path / "deep.zip")
    monkeypatch.setattr(gathering, "MOST_ENTRIES", 5)
    with pytest.raises(stepwatch.UnreadableRecord, match="over 5 files and folders"):
        stepwatch.read(nodes)


def test_a_record_without_origins_may_be_gathered_twice(tmp_path):
    old = TESTS / "records" / "version-1"
    report = stepwatch.read([old, shutil.make_archive(tmp_path / "old", "zip", old)])
    assert [(one.attempt, one.ending, one.began_at) for one in report.attempts] == [
        (1, "rank_stalled", None)
    ]


def test_the_command_takes_several_places_and_names_one_that_is_missing(nodes, capsys):
    first, *rest = map(str, nodes)
    assert main([first, "--attempt", "1", *rest]) == 1
    assert "rank 2 (n3) crashed with SIGSEGV" in capsys.readouterr().out.splitlines()[0]
    assert main([first, f"{first}-typo"]) == 2
    assert f"cannot read {first}-typo: No such file" in capsys.readouterr().err
    with pytest.raises(TypeError, match="as a list"):
        stepwatch.read(*nodes[:2])
