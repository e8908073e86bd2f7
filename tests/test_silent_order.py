"""The order of collectives under real DDP, with steps that are inferred."""

from jobs import line_of


def test_join_and_evaluation_are_legal_and_a_swap_in_one_step_is_not(job):
    assert job.run("uneven_epochs.py").wait() == [0]
    # Only the earliest is told of, so any blame for the epochs before would take its place.
    (swap,) = [found for found in job.report.findings if found.kind == "collective_mismatch"]
    assert (swap.cause, swap.ranks, swap.severity) == ("order", [1], "warning")
    assert swap.step == job.report.ranks[1].steps - 5
    assert swap.location.line == line_of("uneven_epochs.py", "too early")
