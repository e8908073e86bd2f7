"""The agreement on a step, with threads for ranks and one real store."""

import contextlib
import itertools
import random
import threading
import time
import uuid

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import PATIENCE_SECONDS

from stepwatch._core import StopCause
from stepwatch.stopping import Loop
from stepwatch.stops.ballot import Ballot
from stepwatch.stops.request import Request

SIGTERM, BY_HAND = Request(StopCause.SIGNAL, 15), Request(StopCause.REQUEST)
NO_PAUSE = contextlib.nullcontext()


@pytest.fixture(scope="module")
def new_store():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return lambda: dist.PrefixStore(uuid.uuid4().hex, server)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class ForbiddenPause:
    def __enter__(self):
        raise AssertionError("a rank was made to wait")

    def __exit__(self, *_):
        pass


def advance_all(ballots, store, times=4):
    for ballot in ballots * times:
        ballot.advance(store)


@settings(max_examples=40)
@given(
    size=st.integers(2, 6),
    lead=st.sampled_from([0, 1, 5, 10**9]),
    wishes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 20)), min_size=1, max_size=3),
    impatient_until=st.sampled_from([0, 30]),
    seed=st.integers(0, 2**32),
)
def test_all_ranks_are_told_the_same_at_one_step(
    new_store, size, lead, wishes, impatient_until, seed
):
    """A host gets at most `lead` steps ahead, as collectives see to. Early ballots may time out."""
    store, readings = new_store(), itertools.count()

    def clock():
        return min(next(readings), impatient_until) * PATIENCE_SECONDS / 4

    ballots = [Ballot(rank, size, PATIENCE_SECONDS, clock) for rank in range(size)]
    reached, told = [0] * size, {}
    moved, is_over = threading.Condition(), threading.Event()

    def train(rank, chance):
        for step in itertools.count():
            with moved:
                reached[rank] = step
                moved.notify_all()
                moved.wait_for(lambda step=step: min(reached) >= step - lead or is_over.is_set())
            time.sleep(chance.random() / 2000)
            if (rank, step) in [(who % size, when) for who, when in wishes]:
                ballots[rank].wish = [SIGTERM, BY_HAND][rank % 2]
            if (request := ballots[rank].arrive(NO_PAUSE)) or is_over.is_set():
                told[rank] = (step, request)
                return

    def listen(rank, chance):
        while not is_over.wait(chance.random() / 500):
            ballots[rank].advance(store)

    threads = [
        threading.Thread(target=work, args=[rank, random.Random(seed + rank)], daemon=True)
        for work in (train, listen)
        for rank in range(size)
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for thread in threads[:size]:
        thread.join(deadline - time.monotonic())
    outcome = dict(told)
    is_over.set()
    for thread in threads[size:]:
        thread.join()
    assert len(outcome) == size
    ((_, request),) = set(outcome.values())
    assert request in (SIGTERM, BY_HAND)


def test_no_rank_waits_for_one_that_never_asks(new_store):
    store, ballot = new_store(), Ballot(0, 2, 10)
    ballot.wish = BY_HAND
    advance_all([ballot], store)
    assert [ballot.arrive(ForbiddenPause()) for _ in range(3)] == [None] * 3


def test_a_ballot_that_a_rank_sleeps_through_is_void_for_it_too_and_the_next_one_counts(new_store):
    store, clock = new_store(), Clock()
    awake, asleep = ballots = [Ballot(rank, 2, 10, clock) for rank in range(2)]
    advance_all(ballots, store)
    awake.wish = SIGTERM
    advance_all([awake], store)
    clock.now = 11
    awake.advance(store)
    assert awake.arrive(ForbiddenPause()) is None
    asleep.advance(store)  # its vote completes the count, too late
    assert not asleep.is_agreed
    advance_all(ballots, store)
    assert [asleep.arrive(ForbiddenPause()) for _ in range(2)] == [None, SIGTERM]
    assert awake.arrive(ForbiddenPause()) == SIGTERM


def test_rank_0_whose_store_it_may_be_learns_the_result_last(new_store):
    store = new_store()
    first, second = ballots = [Ballot(rank, 2, PATIENCE_SECONDS) for rank in range(2)]
    advance_all(ballots, store)
    second.wish = BY_HAND
    second.advance(store)
    advance_all([first], store)
    assert not first.is_agreed
    advance_all([second, first], store, times=1)
    assert first.is_agreed


def test_a_rank_whose_store_has_frozen_goes_on(new_store):
    store = new_store()
    ballots = [Ballot(rank, 2, 0.01, Clock()) for rank in range(2)]
    advance_all(ballots, store)
    ballots[0].wish = BY_HAND
    ballots[0].advance(store)
    assert ballots[0].arrive(NO_PAUSE) is None
    assert ballots[0].arrive(ForbiddenPause()) is None


def test_a_ballot_costs_each_rank_the_same_few_calls_in_a_job_of_any_size(new_store):
    class Counting:
        def __init__(self):
            self.store, self.calls = new_store(), 0

        def __getattr__(self, name):
            self.calls += 1
            return getattr(self.store, name)

    store, size = Counting(), 512
    ballots = [Ballot(rank, size, PATIENCE_SECONDS) for rank in range(size)]
    advance_all(ballots, store, times=1)
    store.calls = 0
    advance_all(ballots, store, times=1)
    assert store.calls == size
    ballots[0].wish = BY_HAND
    advance_all(ballots, store, times=3)
    assert {ballot.arrive(ForbiddenPause()) for ballot in ballots} == {BY_HAND}
    assert store.calls < 12 * size


class ToldAt:
    """Stands in for the other ranks."""

    def __init__(self, arrival):
        self._arrivals_left = arrival

    def arrive(self, step):
        self._arrivals_left -= 1
        return BY_HAND if self._arrivals_left == 0 else None

    def leave(self, request):
        raise SystemExit(request.exit_code)


def test_a_script_that_only_calls_due_saves_once_and_exits_at_its_next_step():
    loop = Loop(ToldAt(3))
    assert [loop.is_agreed(step) for step in (7, 7, 8, 9, 9)] == [False] * 3 + [True] * 2
    with pytest.raises(SystemExit, match="77"):
        loop.is_agreed(10)


@pytest.mark.parametrize("arrival", range(2, 8))
@pytest.mark.parametrize("order", ["ds", "sd", "dss", "sds"])
def test_a_script_that_calls_both_never_leaves_a_step_unsaved(order, arrival):
    loop = Loop(ToldAt(arrival))
    for step in range(10):
        answers = [loop.is_agreed(step) if call == "d" else loop.should_stop() for call in order]
        if any(answer for call, answer in zip(order, answers, strict=True) if call == "s"):
            assert answers[order.index("d")]
            return
    pytest.fail("it never stopped")


def test_a_script_that_calls_due_rarely_is_told_by_should_stop():
    loop = Loop(ToldAt(5))
    assert not loop.is_agreed(0)
    assert any(loop.should_stop() for _ in range(10))
