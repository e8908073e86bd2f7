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
    findings = stepwatch.find_stragglers(*arguments, **options)
    return [finding.ranks for finding in findings if finding.kind == "straggler"]


@given(
    ranks=st.integers(2, 40),
    steps=st.integers(20, 300),
    slowdown=st.floats(0.08, 5),
    unit=st.floats(1e-6, 1e3),
    seed=st.integers(0, 1000),
)
def test_one_slow_rank_is_named_alone_in_any_unit(ranks, steps, slowdown, unit, seed):
    times = noisy(steps, ranks, seed) * unit
    assert stepwatch.find_stragglers(times) == []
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


def test_a_heavy_role_is_an_imbalance_and_blames_no_rank():
    (finding,) = stepwatch.find_stragglers(noisy(30, 4) * [1, 1, 1.6, 1.6], [0, 0, 1, 1])
    assert (finding.kind, finding.cause) == ("imbalance", "stage")
    assert (finding.ranks, finding.busiest) == ([], [2, 3])
    assert finding.cost == pytest.approx(1 - 1.3 / 1.6, abs=0.02)


def test_all_ranks_slowing_together_is_dated():
    times = noisy(200, 4)
    times[120:] *= 1.1
    (finding,) = stepwatch.find_stragglers(times)
    assert (finding.kind, finding.ranks, finding.step) == ("slowdown", [], 120)


NOISES = {
    "heavy-tailed": lambda random, shape: numpy.exp(0.012 * random.standard_t(3, shape)),
    "sequence lengths": lambda random, shape: random.lognormal(0, 0.15, shape),
    "one batch in five is long": lambda random, shape: (
        random.lognormal(0, 0.01, shape) * (1 + (random.random(shape) < 0.2))
    ),
    "long batches come in runs": lambda random, shape: random.lognormal(0, 0.15, shape).repeat(
        4, axis=0
    )[: shape[0]],
    "all batches of a step have one of two lengths": lambda random, shape: (
        random.lognormal(0, 0.01, shape) * (1 + 0.3 * (random.random((shape[0], 1)) < 0.45))
    ),
    "one rank is noisier": lambda random, shape: (
        random.lognormal(0, 0.01, shape) ** ([15] + [1] * (shape[1] - 1))
    ),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_noise_makes_no_straggler_and_no_slowdown(noise, ranks):
    for seed in range(25):
        times = NOISES[noise](numpy.random.default_rng(seed), (1000, ranks))
        verdicts = {(finding.kind, finding.cause) for finding in stepwatch.find_stragglers(times)}
        assert {kind for kind, cause in verdicts if cause != "spikes"} <= {"imbalance"}, seed


@pytest.mark.parametrize("ranks", [8, 64])
def test_shards_with_lengths_of_their_own_make_no_straggler(ranks):
    for seed in range(20):
        shards = numpy.random.default_rng(seed).lognormal(0, 0.05, (20, ranks)).repeat(50, axis=0)
        assert named(noisy(1000, ranks, seed) * shards) == [], seed


@pytest.mark.parametrize(
    ("noise", "slowdown"), [("heavy-tailed", 0.06), ("sequence lengths", 0.25)]
)
@pytest.mark.parametrize("ranks", [3, 8, 64, 1000])
def test_a_slow_rank_is_named_within_50_steps(noise, slowdown, ranks):
    for seed in range(20):
        times = NOISES[noise](numpy.random.default_rng(seed), (50, ranks))
        times[:, seed % ranks] *= 1 + slowdown
        assert named(times) == [[seed % ranks]], seed


@given(
    st.lists(
        st.lists(st.floats() | st.floats(0.9, 1.1), min_size=3, max_size=3), min_size=1, max_size=80
    )
)
def test_any_numbers_give_finite_figures_or_a_clear_error(times):
    try:
        findings = stepwatch.find_stragglers(times)
    except ValueError as error:
        findings = []
        assert "not enough data" in str(error)
    for finding in findings:
        assert 0 <= finding.cost <= 1
        assert all(map(math.isfinite, finding.figures.values()))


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
