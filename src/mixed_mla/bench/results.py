"""What was measured, and the figures that follow from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .cases import Case

NOISE_SHARE, NOISE_US = 0.03, 0.5  # two timings of one kernel differ by less than these together


def geometric_mean(values: Sequence[Any]) -> float | None:
    """None if a value is missing."""
    return statistics.geometric_mean(values) if all(values) else None


def json_error(error: float | None) -> float | None:
    """JSON has no infinity."""
    return None if error == math.inf else error


@dataclass
class Rival:
    """A peer's result in one of its settings. One that failed has no time."""

    peer: str
    setting: str
    error: float | None = None
    failure: str | None = None
    time_us: float | None = None
    append: str | None = None  # in a step, what wrote its new tokens


@dataclass
class Result:
    """A case that failed has no time."""

    case: Case
    backend: str | None = None
    error: float | None = None  # the worst request's, against float64
    failure: str | None = None
    time_us: float | None = None
    floor_us: float | None = None
    host_us: float | None = None  # None on a CPU, where it is the whole time
    rivals: list[Rival] = field(default_factory=list)

    @property
    def peer_times(self) -> dict[str, float]:
        """Each peer's best."""
        timed = sorted((rival.time_us, rival.peer) for rival in self.rivals if rival.time_us)
        return {peer: time for time, peer in reversed(timed)}

    @property
    def gb_per_s(self) -> float | None:
        return self.case.bytes / self.time_us / 1e3 if self.time_us else None

    @property
    def tflops(self) -> float | None:
        return self.case.flops / self.time_us / 1e6 if self.time_us else None

    @property
    def floor_share(self) -> float | None:
        return self.floor_us / self.time_us if self.time_us and self.floor_us else None

    @property
    def below_floor(self) -> bool:
        """Too fast to have read every byte from memory, so not to be trusted."""
        if self.time_us is None or self.floor_us is None:
            return False
        return self.time_us < (1 - NOISE_SHARE) * self.floor_us - NOISE_US


@dataclass
class Report:
    suite: str
    device: str
    versions: dict[str, str]
    method: str
    results: list[Result]

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(result.case.format for result in self.results))

    def in_format(self, format: str) -> list[Result]:
        return [result for result in self.results if result.case.format == format]

    def relative_time(self, result: Result) -> float | None:
        """As a multiple of the time of its baseline."""
        for other in self.in_format(result.case.format):
            if other.case.name == result.case.baseline and other.time_us and result.time_us:
                return result.time_us / other.time_us
        return None

    def fastest_bf16_peer(self, result: Result) -> float | None:
        """Its time for the same work, over a bf16 cache."""
        same = (other for other in self.in_format("bf16") if other.case.work == result.case.work)
        return min((time for other in same for time in other.peer_times.values()), default=None)

    def geometric_means(self) -> dict[str, dict[str, float | None]]:
        """By format, the leaderboard's score. A mean that would leave out a failed case is None."""
        if self.suite != "leaderboard":
            return {}

        def mean(format: str, figure: str) -> float | None:
            return geometric_mean([getattr(result, figure) for result in self.in_format(format)])

        figures = "time_us", "floor_us", "gb_per_s", "floor_share", "host_us"
        return {format: {figure: mean(format, figure) for figure in figures} for format in self.formats}

    def record(self, result: Result) -> dict[str, Any]:
        return {
            **asdict(result.case),
            "tokens": result.case.tokens,
            "bytes": result.case.bytes,
            "backend": result.backend,
            "failure": result.failure,
            "error": json_error(result.error),
            "time_us": result.time_us,
            "floor_us": result.floor_us,
            "host_us": result.host_us,
            "gb_per_s": result.gb_per_s,
            "tflops": result.tflops,
            "floor_share": result.floor_share,
            "below_floor": result.below_floor,
            "relative_time": self.relative_time(result),
            "peers": [asdict(x) | {"error": json_error(x.error)} for x in result.rivals],
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "suite": self.suite,
            "device": self.device,
            "versions": self.versions,
            "method": self.method,
            "results": [self.record(result) for result in self.results],
            "geometric_means": self.geometric_means(),
        }
