import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stepwatch


def noisy(steps, ranks, seed=0):
    return numpy.random.default_rng(seed).lognormal(0, 0.01, (steps, ranks))


def named(*arguments, **options):
    return [finding.ranks for finding in stepwatch.find_stragglers(*arguments, **options)]


@given(
    ranks=st.integers(2, 40),
    steps=st.integers(20, 300),
    slowdown=st.floats(0.08, 5),
    unit=st.floats(1e-6, 1e3),
    seed=st.integers(0, 1000),
)
def test_one_slow_rank_is_named_alone_in_any_unit(ranks, steps, slowdown, unit, seed):
    times = noisy(steps, ranks, seed) * unit
    assert named(times) == []
    times[:, seed % ranks] *= 1 + slowdown
    (finding,) = stepwatch.find_stragglers(times)
    assert (finding.kind, finding.ranks) == ("straggler", [seed % ranks])
    assert finding.figures["slowdown"] == pytest.approx(slowdown, abs=0.02 * (1 + slowdown))


def test_cv_and_z_score_of_one_rank_10_percent_slow_among_four():
    (finding,) = stepwatch.find_stragglers([[1, 1, 1.1, 1]] * 30)
    assert finding.figures["cv"] == pytest.approx(numpy.std([1, 1, 1.1, 1]) / 1.025)
    assert finding.figures["z_score"] > 1.5  # the most that a plain z-score can reach


@pytest.mark.parametrize(
    "convert", [numpy.asfortranarray, numpy.ndarray.tolist, torch.tensor, numpy.float32]
)
def test_any_kind_of_table_works(convert):
    assert named(convert(noisy(30, 4) * [1, 1.2, 1, 1])) == [[1]]


@pytest.mark.parametrize("roles", [["a", "a", "b", "b"], [0, 0, 1, 1], torch.tensor([0, 0, 1, 1])])
def test_ranks_are_compared_only_within_their_role(roles):
    assert named(noisy(30, 4) * [1, 1, 1.6, 1.6], roles) == []
    assert named(noisy(30, 4) * [1.1, 1, 1.6, 1.6], roles) == [[0]]


def test_the_threshold_can_be_raised():
    assert named(noisy(30, 4) * [1, 1.1, 1, 1], threshold="20%") == []


@pytest.mark.parametrize("missing", [math.nan, math.inf, 0, -1])
def test_invalid_times_count_as_missing(missing):
    times = noisy(40, 4) * [1, 1, 1, 1.2]
    times[::3, 3] = times[:, 0] = missing
    assert named(times) == [[3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([noisy(5, 4)], "not enough data"),
        ([noisy(50, 1)], "not enough data"),
        ([numpy.full((50, 4), math.nan)], "not enough data"),
        ([[]], "steps x ranks"),
        ([[1.0, 2.0]], "steps x ranks"),
        ([[[1, 2], [1]]], r"lengths \[1, 2\]"),
        ([noisy(50, 4), ["a"]], "roles has 1 labels"),
    ],
)
def test_bad_input_is_refused_with_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        stepwatch.find_stragglers(*arguments)
