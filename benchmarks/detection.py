"""How soon the detector names a slow rank, and how often it names a healthy one.

Seeded own times go through stepwatch.find_stragglers as a run grows, as the monitor would see them.
"""

import argparse
import functools
import multiprocessing

import numpy

import stepwatch

NOISES = ("quiet", "noisy")
RANKS = (2, 3, 4, 8, 16, 64)
LARGE = 16_384
AIMS = {"quiet": 0.06, "noisy": 0.25}
CURVE = {"quiet": (0.03, 0.04, 0.05, 0.06, 0.1), "noisy": (0.06, 0.1, 0.15, 0.25, 0.5)}
CURVE_STEPS = (15, 25, 50, 100, 200, 500)
FIRST_LOOK = 12
HEALTHY_STEPS = 1000


def own_times(noise: str, steps: int, ranks: int, seed: tuple[int, ...]) -> numpy.ndarray:
    random = numpy.random.default_rng([NOISES.index(noise), ranks, *seed])
    if noise == "quiet":  # Student's t with 3 degrees of freedom has a variance of 3
        return numpy.exp(0.02 / 3**0.5 * random.standard_t(3, (steps, ranks)))
    return random.lognormal(0, 0.15, (steps, ranks))


def looks(steps: int, ranks: int) -> list[int]:
    """After every step at first, and then whenever the run has grown by a tenth."""
    counts = [FIRST_LOOK]
    while counts[-1] < steps:
        is_early = counts[-1] < 50 and ranks < LARGE
        counts.append(counts[-1] + (1 if is_early else counts[-1] // 10))
    return sorted({min(count, steps) for count in counts} | {n for n in CURVE_STEPS if n < steps})


def named(times: numpy.ndarray) -> list[int]:
    findings = stepwatch.find_stragglers(times)
    return [rank for finding in findings if finding.kind == "straggler" for rank in finding.ranks]


def steps_to_name(noise: str, slowdown: float, steps: int, ranks: int, seed: int) -> float:
    """Infinite if the slow rank is not the first to be named, alone."""
    times = own_times(noise, steps, ranks, (1, seed))
    times[:, seed % ranks] *= 1 + slowdown
    for count in looks(steps, ranks):
        if found := named(times[:count]):
            return count if found == [seed % ranks] else numpy.inf
    return numpy.inf


def raises_alarm(noise: str, ranks: int, seed: int) -> bool:
    times = own_times(noise, HEALTHY_STEPS, ranks, (0, seed))
    counts = looks(HEALTHY_STEPS, ranks) if ranks < LARGE else (25, 50, 100, HEALTHY_STEPS)
    return any(named(times[:count]) for count in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="with a slow rank, for each size")
    parser.add_argument("--healthy-runs", type=int, default=4000)
    parser.add_argument("--large-runs", type=int, default=20)
    arguments = parser.parse_args()
    with multiprocessing.Pool() as pool:

        def trials(function, runs, *fixed):
            return numpy.array(pool.map(functools.partial(function, *fixed), range(runs)))

        print("noise  ranks  slow by  named within 50 steps  median steps  false alarms")
        for noise in NOISES:
            for ranks in (*RANKS, LARGE) if arguments.large_runs else RANKS:
                runs = arguments.large_runs if ranks == LARGE else arguments.runs
                healthy = arguments.large_runs if ranks == LARGE else arguments.healthy_runs
                steps = trials(steps_to_name, runs, noise, AIMS[noise], 50, ranks)
                alarms = trials(raises_alarm, healthy, noise, ranks)
                print(
                    f"{noise} {ranks:6} {AIMS[noise]:8.0%} {numpy.mean(steps <= 50):22.1%}"
                    f" {numpy.median(steps):13.0f} {alarms.sum():6.0f} of {healthy}",
                    flush=True,
                )
        print("\n8 ranks: named within", *(f"{steps:6}" for steps in CURVE_STEPS), "steps")
        for noise in NOISES:
            for slowdown in CURVE[noise]:
                steps = trials(steps_to_name, arguments.runs // 2, noise, slowdown, 500, 8)
                shares = (f"{numpy.mean(steps <= limit):6.0%}" for limit in CURVE_STEPS)
                print(f"{noise}, {slowdown:4.0%} slow     ", *shares, flush=True)


if __name__ == "__main__":
    main()
