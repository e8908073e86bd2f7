"""Throughput and model FLOPs utilisation, from what the user says that a step does."""

import math
from dataclasses import dataclass

# Dense bfloat16, as the makers state it. The first name that the model holds counts.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
}


@dataclass(frozen=True)
class Workload:
    tokens: float | None = None
    flops: float | None = None
    peak_flops: float | None = None

    @classmethod
    def checked(cls, tokens: float | None, flops: float | None, peak: float | None) -> "Workload":
        for name, value in (("tokens", tokens), ("FLOPs", flops), ("peak FLOPs", peak)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{value!r} is not a number of {name}; give one above 0, like 4e6")
        return cls(tokens, flops, peak)

    def completed_by(
        self, tokens: float, flops: float, peak_flops: float, device_model: str
    ) -> "Workload":
        known = (1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if name in device_model)
        return Workload(
            self.tokens or tokens or None,
            self.flops or flops or None,
            self.peak_flops or peak_flops or next(known, None),
        )


@dataclass(frozen=True)
class Throughput:
    """Of the whole job, at its mean step."""

    steps_per_second: float
    tokens_per_second: float | None
    flops_per_second: float | None
    peak_flops: float | None
    mfu: float | None

    @classmethod
    def of(cls, workload: Workload, step_seconds: float, world_size: int) -> "Throughput":
        tokens, flops, peak = workload.tokens, workload.flops, workload.peak_flops
        return cls(
            steps_per_second=1 / step_seconds,
            tokens_per_second=tokens and tokens / step_seconds,
            flops_per_second=flops and flops / step_seconds,
            peak_flops=peak,
            mfu=flops and peak and flops / step_seconds / (peak * world_size),
        )
