from hypothesis import given
from hypothesis import strategies as st

from stepwatch.hooks.optimizer import Rounds


def marks(order):
    rounds = Rounds()
    return [rounds.steps_ended_by(ord(optimizer)) for optimizer in order]


@given(optimizers=st.integers(1, 6), steps=st.integers(1, 20))
def test_one_step_for_each_round(optimizers, steps):
    assert sum(marks("abcdef"[:optimizers] * steps)) == steps


def test_from_the_second_round_on_the_last_optimizer_ends_the_step():
    assert marks("abcabcabc") == [1, 0, 0, 0, 0, 1, 0, 0, 1]


def test_an_optimizer_that_replaces_another_loses_no_step():
    assert marks("aaabbb") == [1] * 6


def test_an_optimizer_that_steps_now_and_then_keeps_the_count_near_the_others():
    assert sum(marks("ddddg" * 10)) in (40, 41)
