"""Which checkpoint is loaded, which are kept, and what damage does."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from jobs import TESTS
from states import assert_same, data_file, flip_bit, stock_load

from stepwatch import Checkpointer, CheckpointError


def state_at(step):
    return {"x": torch.full((300_000,), float(step)), "y": torch.full((3,), step), "step": step}


def save_steps(checkpoints, *steps):
    handles = [checkpoints.save(step, state_at(step)) for step in steps]
    checkpoints.wait()
    return [handle.path for handle in handles]


def loaded_step(folder, **options):
    state = state_at(-1)
    step = Checkpointer(folder).load(state, **options)
    assert_same(state, state_at(-1 if step is None else step))
    return step


def test_nothing_to_resume(tmp_path):
    assert loaded_step(tmp_path / "absent") is None
    assert not (tmp_path / "absent").exists()


def test_the_latest_save_counts_even_after_going_back(tmp_path):
    folder = tmp_path / os.fsdecode(b"a b \xc3\xa9 \xff [x]")
    save_steps(Checkpointer(folder, keep=3), 9, 10, 100)
    assert (loaded_step(folder), loaded_step(folder, step=9)) == (100, 9)
    save_steps(Checkpointer(folder, keep=2), 10, 11)
    assert loaded_step(folder) == 11
    with pytest.raises(CheckpointError, match="no checkpoint of step 100; it has 11, 10"):
        loaded_step(folder, step=100)


def test_keep_and_milestones(tmp_path):
    paths = save_steps(Checkpointer(tmp_path, keep=2, keep_every=3), *range(1, 9))
    assert sorted(tmp_path.iterdir()) == [paths[step - 1] for step in (3, 6, 7, 8)]


def test_only_our_own_files_are_deleted(tmp_path):
    folder = tmp_path / "checkpoints"
    checkpoints = Checkpointer(folder, keep=1)
    (first,) = save_steps(checkpoints, 1)
    (first / "config.json").write_text("{}")
    shutil.copytree(first, folder / "best")
    elsewhere = shutil.copytree(first, tmp_path / "elsewhere")
    (folder / "step-00000000.0").symlink_to(elsewhere)
    (folder / "step-00000002.0").mkdir()
    (folder / "step-00000002.0" / ".metadata").write_text("another program's")
    before = {*folder.rglob("*"), *elsewhere.iterdir()} - {first / ".metadata", data_file(first)}
    (second,) = save_steps(checkpoints, 2)
    assert {*folder.rglob("*"), *elsewhere.iterdir()} == {*before, second, *second.iterdir()}
    assert loaded_step(folder, path=folder / "best") == 1


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


@pytest.mark.parametrize(
    ("damage", "is_metadata", "named"),
    [
        (flip_bit, False, "distcp fails its checksum in x"),
        (cut, False, "distcp is cut short"),
        (os.unlink, False, "distcp is missing"),
        (flip_bit, True, ".metadata fails its checksum"),
        (cut, True, ".metadata is cut short"),
        (os.unlink, True, ".metadata is missing"),
    ],
)
def test_damage_is_named_and_never_a_fresh_start(tmp_path, capsys, damage, is_metadata, named):
    older, newer = save_steps(Checkpointer(tmp_path), 1, 2)
    damage(newer / ".metadata" if is_metadata else data_file(newer))
    assert loaded_step(tmp_path) == 1
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "FALLING BACK" in line]
    assert str(newer) in warning and named in warning
    for options in ({"step": 2}, {"path": newer}):
        with pytest.raises(CheckpointError, match=f"{named}|no .metadata"):
            loaded_step(tmp_path, **options)
    shutil.rmtree(older)
    with pytest.raises(CheckpointError, match=named):
        loaded_step(tmp_path)


def test_an_emptied_folder_is_not_a_fresh_start(tmp_path):
    (path,) = save_steps(Checkpointer(tmp_path), 1)
    for file in path.iterdir():
        file.unlink()
    with pytest.raises(CheckpointError, match="is missing"):
        loaded_step(tmp_path)


def test_a_damaged_checkpoint_does_not_displace_a_good_one(tmp_path):
    checkpoints = Checkpointer(tmp_path, keep=2)
    good, damaged = save_steps(checkpoints, 1, 2)
    flip_bit(data_file(damaged))
    checkpoints.load(state_at(0))
    save_steps(checkpoints, 2)
    assert good.exists()
    latest = save_steps(checkpoints, 3, 4)
    assert sorted(tmp_path.iterdir()) == latest


def test_a_bit_flipped_anywhere_is_caught(tmp_path):
    state = {"a": torch.rand(5), "b": torch.rand(300_000), "c": "text", "d": torch.rand(7)}
    saved = Checkpointer(tmp_path).save(1, state)
    saved.wait()
    for file in saved.path.iterdir():
        size = file.stat().st_size
        ends = [*range(min(size, 5000)), *range(max(0, size - 5000), size)]
        for offset in (0, size - 1, *random.Random(0).sample(ends, 100)):
            flip_bit(file, offset)
            with pytest.raises(CheckpointError, match="damaged"):
                Checkpointer(tmp_path).load(state)
            flip_bit(file, offset)


def test_a_checkpoint_under_another_name_is_not_a_fresh_start(tmp_path):
    (path,) = save_steps(Checkpointer(tmp_path), 1)
    path.rename(tmp_path / "mine")
    for folder in (tmp_path, tmp_path / "mine"):
        with pytest.raises(CheckpointError, match=r"mine is a checkpoint.*path="):
            loaded_step(folder)


def test_everything_is_synced_before_the_rename_and_nothing_is_deleted_before_it(tmp_path):
    save_steps(Checkpointer(tmp_path / "c"), 1)
    code = "import stepwatch, sys; stepwatch.Checkpointer(sys.argv[1], keep=1).save(2, {'a': 1})"
    trace = ("strace", "-fy", "--seccomp-bpf", "-etrace=/sync$|^rename|^unlink", "-o", "trace")
    subprocess.run([*trace, sys.executable, "-c", code, tmp_path / "c"], check=True, cwd=tmp_path)
    calls = (tmp_path / "trace").read_text().splitlines()
    calls = [line for line in calls if str(tmp_path) in line]
    expected = [
        ("fdatasync", ".distcp"),
        ("fdatasync", ".draft"),
        ("rename", ".metadata"),
        ("fsync", ".partial>"),
        ("rename", 'step-00000002.2"'),
        ("fsync", "/c>"),
        ("rename", ".pruned"),
        ("fsync", "/c>"),
        ("unlink", ".pruned/.metadata"),
    ]
    for line, (call, subject) in zip(calls[: len(expected)], expected, strict=True):
        assert call in line and subject in line, calls


def test_format_version_1_still_opens():
    folder = TESTS / "records" / "checkpoint-version-1"
    expected = {"weight": torch.arange(6.0).view(2, 3), "step": 3}
    loaded = {"weight": torch.zeros(2, 3), "step": 0}
    assert Checkpointer(folder).load(loaded) == 3
    assert_same(loaded, expected)
    loaded = {"weight": torch.zeros(2, 3), "step": 0}
    assert_same(stock_load(loaded, folder / "step-00000003.1"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep must be 1 or more"),
        ({"keep_every": 0.5}, "keep_every must be a whole number"),
        ({"every": 1.5}, 'a time such as "30m"'),
        ({"every": "soon"}, "not a duration"),
        ({"every": 5, "mtbf": "1h"}, "not both"),
        ({"dir": "s3://id:secret@bucket/run"}, "holds a credential"),
        ({"dir": __file__}, "is a file"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        Checkpointer(**{"dir": tmp_path, **options})
