"""The options, declared once for the command line, STEPWATCH_* variables and `init` keywords."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch import _core
from stepwatch.storage.location import Location, parse_location

# A monitor leaves the folder that it was started in, where the user's command is meant to run.
WORKING_FOLDER_VARIABLE = "STEPWATCH_WORKING_FOLDER"

_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_LONGEST_SECONDS = 365 * 86400.0


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_duration(value: float | str) -> float:
    """Seconds, from `90`, `"90s"` or `"5m"`."""
    text = str(value).strip().lower()
    number = text.rstrip("msinhd")
    seconds = _number(number) * _SECONDS_PER_UNIT.get(text[len(number) :] or "s", math.nan)
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ValueError(f"{value!r} is not a duration above 0 and up to a year; try 90, 90s or 5m")
    return seconds


def parse_share(value: float | str) -> float:
    """A fraction, from `0.04` or `"4%"`."""
    text = str(value).strip()
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not (0 < share < 1 or (text.endswith("%") and 0 < share < math.inf)):
        raise ValueError(f"{value!r} is not a share; try 4% or 0.04")
    return share


def parse_steps(value: int | str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{value!r} is not a whole number of steps above 0; try 100")
    return int(text)


def parse_response(value: str) -> str:
    if value not in ("warn", "evict"):
        raise ValueError(f"{value!r} is not a response to a straggler; try warn or evict")
    return value


def parse_command(value: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{value!r} is not a shell command; try 'cat >> findings.jsonl'")
    return value


def _option(default: object, parse: Callable[[Any], object], metavar: str, text: str) -> Any:
    metadata = {"parse": parse, "metavar": metavar, "help": text}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Durations are in seconds."""

    dir: Location | None = _option(
        None, parse_location, "DIR", "where the record goes (default: under ./stepwatch-runs)"
    )
    hang_timeout: float | None = _option(
        None, parse_duration, "T", "end the job after T without progress, from its first step on"
    )
    startup_timeout: float | None = _option(
        None, parse_duration, "T", "end the job after T without progress before its first step"
    )
    warn_after: float = _option(
        _core.DEFAULT_WARN_AFTER, parse_duration, "T", "the shortest silence that draws a warning"
    )
    straggler_threshold: float = _option(
        _core.DEFAULT_STRAGGLER_THRESHOLD, parse_share, "SHARE", "the least slowdown that counts"
    )
    gc_every: int | None = _option(
        None, parse_steps, "N", "run full garbage collections on all ranks together, every N steps"
    )
    grace: float = _option(
        25.0, parse_duration, "T", "how long a signal is held back for a last save (default: 25s)"
    )
    on_straggler: str = _option(
        "warn", parse_response, "warn|evict", "evict: save, stop, and list the host in exclude.txt"
    )
    evict_after: float = _option(
        30.0, parse_duration, "T", "how long a straggler must last to be evicted (default: 30s)"
    )
    on_finding: str | None = _option(
        None, parse_command, "COMMAND", "a shell command that gets each finding as JSON on stdin"
    )

    @classmethod
    def resolve(cls, given: Mapping[str, object]) -> "Options":
        """Take what is given, then the environment, then the defaults."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        if unknown := sorted(given.keys() - fields.keys()):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(fields)}")
        values = {}
        for name, field in fields.items():
            source, value = name, given.get(name)
            if value is None:
                source, value = _variable(name), os.environ.get(_variable(name)) or None
            if value is not None:
                try:
                    values[name] = field.metadata["parse"](value)
                except ValueError as error:
                    raise ValueError(f"{source}: {error}") from None
        return cls(**values)

    def as_environment(self) -> dict[str, str]:
        """The variables from which `resolve` gives these options back."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        values["straggler_threshold"] = f"{100 * self.straggler_threshold}%"
        variables = {_variable(name): str(value) for name, value in values.items()}
        if self.on_finding is not None:
            variables[WORKING_FOLDER_VARIABLE] = str(Path.cwd())
        return variables


def _variable(name: str) -> str:
    return f"STEPWATCH_{name.upper()}"
