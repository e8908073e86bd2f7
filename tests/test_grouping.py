"""Which files are of one attempt, and in what order attempts came, on made-up labels."""

import random
from pathlib import Path, PurePosixPath

import pytest

from stepwatch.report.gathering import Folder, FoundFile
from stepwatch.report.matching import match_attempts
from stepwatch.report.node_records import sort_into_records
from stepwatch.report.runs import arrange

TOP = PurePosixPath("/top")
LAYOUTS = {
    "shared": "run/attempt-{number}",
    "own disks": "{host}/run/attempt-{count}",
    "copied over each other": "run/attempt-{count}",
    "uploaded": "run/{host}-{token}",
    "one heap": ".",
}


def labelled(truth, folder, host, rank, began_at, launch, segment=1, job=""):
    file = FoundFile(Path(str(truth)), f"{host}.{segment:04}.swr", Folder.at(TOP / folder, TOP))
    label = {"launch": launch, "node": f"{host}-{rank}", "host": host, "began_at": began_at}
    return file, label | {"job": job, "world_size": 8, "ranks": {rank}, "written_ns": segment}


def runs_of(files):
    records, strays = sort_into_records(files)
    return arrange(match_attempts(records), strays, [])


def truths(run):
    """For each attempt as found, its number and which attempts its files really are of."""
    return [
        (one.number, {int(f.path.name) for r in one.records for s in r.segments for f in s})
        for one in run.attempts
    ]


def history(rng, layout, keys_repeat):
    """Clocks are up to ten minutes apart, restarts can be quicker, and hosts get replaced."""
    size, count = rng.randint(2, 5), rng.randint(1, 9)
    hosts = [f"h{rank}" for rank in range(size)]
    skews, counts, files, now = {}, {}, [], 1.8e9
    for number in range(1, count + 1):
        token = f"{rng.getrandbits(64):x}"
        for rank, host in enumerate(hosts):
            began_at = now + skews.setdefault(host, rng.uniform(-300, 300)) + rng.uniform(0, 3)
            counts[host] = counts.get(host, 0) + 1
            folder = layout.format(number=number, host=host, count=counts[host], token=token)
            launch = "same" if keys_repeat else token
            for segment in rng.choice([[1], [1, 1], [4, 5]]):
                files.append(labelled(number, folder, host, rank, began_at, launch, segment))
        now += rng.uniform(20, 200)
        if rng.random() < 0.4:
            replaced = rng.sample(range(size), size if "{number}" in layout else size - 1)
            for rank in replaced[: rng.randint(1, size)]:
                hosts[rank] = f"h{rank}-{number}"
            # With alike keys, only the time can place a new host, so it must exceed the skew.
            now += 1500 if keys_repeat and "{number}" not in layout else 0
    rng.shuffle(files)
    return count, files


@pytest.mark.parametrize("keys_repeat", [False, True], ids=["random keys", "repeated keys"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attempts_are_recovered_in_order_however_files_were_gathered(layout, keys_repeat):
    for seed in range(100):
        count, files = history(random.Random(seed), LAYOUTS[layout], keys_repeat)
        (run,) = runs_of(files)
        assert truths(run) == [(number, {number}) for number in range(1, count + 1)], seed
        for record in (record for one in run.attempts for record in one.records):
            names = [copies[0].name for copies in record.segments]
            assert names == sorted(set(names)), seed


def test_a_node_that_missed_an_attempt_of_a_repeated_key_is_placed_by_its_rhythm():
    starts = {1: 0, 2: 50, 3: 170, 4: 200}
    files = [labelled(n, f"a/attempt-{n}", "a", 0, at, "same") for n, at in starts.items()]
    for count, n in enumerate((1, 3, 4), 1):
        files.append(labelled(n, f"b/attempt-{count}", "b", 1, starts[n] + 160, "same"))
    (run,) = runs_of(files)
    assert truths(run) == [(n, {n}) for n in starts]
    assert [one.is_matched_by_time for one in run.attempts] == [True, False, True, True]


def test_folders_keep_their_numbers_and_order_whatever_a_clock_did():
    files = [labelled(n, f"run/attempt-{n}", "a", 0, 1e9 - n * 1e5, f"key{n}") for n in (2, 9, 10)]
    assert truths(*runs_of(files)) == [(2, {2}), (9, {9}), (10, {10})]


def test_directories_are_one_run_if_a_job_moved_and_two_if_it_ran_twice():
    def runs(second_host, job):
        first = labelled(1, "x/attempt-1", "a", 0, 1e9, "one", job=job)
        second = labelled(2, "y/attempt-1", second_host, 0, 2e9, "two", job=job)
        return [truths(run) for run in runs_of([first, second])]

    assert runs("b", "77") == [[(1, {1}), (2, {2})]]
    assert runs("a", "77") == runs("b", "") == [[(1, {1})], [(1, {2})]]
