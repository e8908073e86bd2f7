import pytest

import stepwatch
from stepwatch.options import Options, parse_duration, parse_share


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (90, 90),
        ("90", 90),
        ("90s", 90),
        ("5m", 300),
        (" 1.5H ", 5400),
        ("5 min", 300),
        ("250ms", 0.25),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "0", "-5", "nan", "inf", "5x", "1h30m", "1e99", True])
def test_bad_durations_name_the_remedy(text):
    with pytest.raises(ValueError, match="try 90, 90s or 5m"):
        parse_duration(text)


def test_a_bare_4_is_not_taken_for_400_percent():
    assert parse_share("4%") == parse_share(0.04) == 0.04
    with pytest.raises(ValueError, match="try 4%"):
        parse_share("4")


@pytest.mark.parametrize("steps", [0, -1, 1.5, "5m", True])
def test_gc_every_takes_whole_steps(steps):
    with pytest.raises(ValueError, match=r"gc_every: .* whole number of steps above 0; try 100"):
        Options.resolve({"gc_every": steps})


def test_a_keyword_beats_a_variable_and_options_survive_the_environment(monkeypatch):
    monkeypatch.setenv("STEPWATCH_HANG_TIMEOUT", "1m")
    monkeypatch.setenv("STEPWATCH_WARN_AFTER", "1m")
    options = Options.resolve(
        {"dir": "run", "warn_after": 5, "straggler_threshold": "150%", "gc_every": 7}
    )
    assert (options.hang_timeout, options.warn_after) == (60, 5)
    for name, value in options.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Options.resolve({}) == options


def test_init_refuses_bad_options():
    with pytest.raises(TypeError, match=r"unknown option 'hang_timeot'.*hang_timeout"):
        stepwatch.init("run", hang_timeot=5)
    with pytest.raises(ValueError, match="holds a credential"):
        stepwatch.init("s3://id:secret@bucket/run")
