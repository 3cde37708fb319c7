"""Metrics as plain numbers, and Prometheus's text format.

Routers scrape every 50 ms and every token is observed, which prometheus-client is too slow for. Here an observation is
a bisection, and a scrape fills in one prebuilt template per series. Whole numbers are printed without a decimal point,
because llm-d's tests parse them as integers.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = Mapping[str, str]


def format_labels(labels: Labels) -> str:
    pairs = ",".join(f'{name}="{_escape(value)}"' for name, value in sorted(labels.items()))
    return f"{{{pairs}}}" if pairs else ""


def format_number(value: float) -> str:
    return str(int(value)) if value % 1 == 0 else repr(value)


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class Scalar:
    """A counter or a gauge."""

    __slots__ = ("value",)

    def __init__(self, value: float = 0) -> None:
        self.value = value


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum: float = 0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Family:
    def __init__(self, name: str, kind: Literal["counter", "gauge", "histogram"], summary: str) -> None:
        self.name = name
        self._header = f"# HELP {name} {summary}\n# TYPE {name} {kind}\n"
        self._series: list[Callable[[], str]] = []

    def scalar(self, labels: Labels, scalar: Scalar | None = None) -> Scalar:
        series, prefix = scalar or Scalar(), f"{self.name}{format_labels(labels)} "
        self._series.append(lambda: f"{prefix}{format_number(series.value)}\n")
        return series

    def histogram(self, labels: Labels, histogram: Histogram) -> Histogram:
        bounds = [*(repr(float(bound)) for bound in histogram.bounds), "+Inf"]
        lines = [f"{self.name}_bucket{format_labels({**labels, 'le': bound})}" for bound in bounds]
        lines += [f"{self.name}_{suffix}{format_labels(labels)}" for suffix in ("count", "sum")]
        template = "".join(f"{line.replace('%', '%%')} %s\n" for line in lines)

        @lru_cache(maxsize=1)  # most histograms are as they were at the last scrape
        def render(total: float, *counts: int) -> str:
            cumulative = list(accumulate(counts))
            return template % (*cumulative, cumulative[-1], format_number(total))

        self._series.append(lambda: render(histogram.sum, *histogram.counts))
        return histogram

    def collect(self, samples: Callable[[], Iterable[tuple[Labels, float]]]) -> None:
        """Add series whose labels are known only at the time of the scrape."""
        self._series.append(
            lambda: "".join(f"{self.name}{format_labels(labels)} {format_number(n)}\n" for labels, n in samples())
        )

    def render(self) -> str:
        return self._header + "".join([render() for render in self._series])


class Registry:
    def __init__(self) -> None:
        self._families: list[Family] = []

    def family(self, name: str, kind: Literal["counter", "gauge", "histogram"], summary: str) -> Family:
        self._families.append(Family(name, kind, summary))
        return self._families[-1]

    def render(self) -> str:
        return "".join([family.render() for family in self._families])
