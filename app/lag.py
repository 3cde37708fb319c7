"""Notices when the simulator cannot keep up with the time that it simulates."""

import logging

from engine.core import Engine
from engine.duration import MILLISECOND, SECOND
from metrics.exposition import Histogram
from metrics.families import LAG_BUCKETS

logger = logging.getLogger(__name__)

_WINDOW = 2 * SECOND
_LEAST_SAMPLES = 10
_BETWEEN_WARNINGS = 30 * SECOND
_LEAST_NOTICEABLE = 2 * MILLISECOND
_TOLERANCE = 0.1  # of the shortest delay


class LagMeter:
    """Lag is how long after a deadline the engine has done what was due. With no delays there are no deadlines."""

    def __init__(self, engine: Engine, histogram: Histogram | None = None) -> None:
        self._engine = engine
        self._histogram = histogram or Histogram(LAG_BUCKETS)
        self._window_end = self._quiet_until = self._total = self._count = 0

    def record(self, deadline: int, now: int) -> None:
        if not (delay := self._engine.latency.shortest_delay):
            return
        self._histogram.observe((now - deadline) / SECOND)
        self._total += now - deadline
        self._count += 1
        if now < self._window_end or self._count < _LEAST_SAMPLES:
            return
        mean = self._total / self._count
        if self._window_end and now >= self._quiet_until and mean > max(_LEAST_NOTICEABLE, _TOLERANCE * delay):
            self._quiet_until = now + _BETWEEN_WARNINGS
            logger.warning(
                "Running %.1f ms late on average, which distorts delays of %.1f ms. The simulator is short of CPU: "
                "give it a core of its own, or spread the load over more of them",
                mean / MILLISECOND,
                delay / MILLISECOND,
            )
        self._window_end, self._total, self._count = now + _WINDOW, 0, 0
