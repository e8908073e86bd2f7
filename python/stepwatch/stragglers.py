"""The straggler detector, on times measured elsewhere."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from stepwatch import _core
from stepwatch.options import parse_share
from stepwatch.report.model import Finding


def find_stragglers(
    own_seconds: Iterable[Sequence[float]],
    roles: Iterable[Hashable] | None = None,
    *,
    threshold: float | str = _core.DEFAULT_STRAGGLER_THRESHOLD,
) -> list[Finding]:
    """Find the ranks that are persistently slower than the others in their role, worst first.

    After them come the findings that blame no rank: `imbalance` and `slowdown`.

    `own_seconds` is a steps x ranks array or list of lists, without the time spent waiting for
    other ranks. NaN, zero and negative values count as missing. `roles` has a label for each rank.
    Raises ValueError if there is too little to compare.
    """
    values, ranks = _flatten(own_seconds)
    # Through Python values, since each element of a tensor would be a role of its own.
    labels = roles.tolist() if roles is not None and hasattr(roles, "tolist") else roles
    names = ["all"] * ranks if labels is None else [str(label) for label in labels]
    if len(names) != ranks:
        raise ValueError(f"roles has {len(names)} labels, and own_seconds has {ranks} ranks")
    found = _core.find_stragglers(values, names, parse_share(threshold))
    return [Finding.of(finding) for finding in found]


def _flatten(table: Any) -> tuple[Any, int]:
    shape_error = "own_seconds must be steps x ranks: one row of numbers for each step"
    if hasattr(table, "__array__"):
        import numpy  # present wherever an array is

        matrix = numpy.ascontiguousarray(numpy.asarray(table), dtype=numpy.float64)
        if matrix.ndim != 2 or matrix.size == 0:
            raise ValueError(f"{shape_error}; its shape is {matrix.shape}")
        return matrix, matrix.shape[1]
    values = array("d")
    widths = set()
    try:
        for row in table:
            widths.add(len(row))
            values.extend(iter(row))
    except TypeError as error:
        raise ValueError(f"{shape_error}, with NaN for a missing one ({error})") from None
    if len(widths) != 1 or not values:
        raise ValueError(f"{shape_error}; its rows have lengths {sorted(widths)}")
    return values, widths.pop()
