"""The standard `process_*` families, from prometheus-client."""

import math
import time

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

_MAX_AGE_S = 1.0


class ProcessMetrics:
    """Reading /proc costs more than all the other families together, so a reading serves for a second."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._text = b""
        self._read_at = -math.inf

    def render(self) -> bytes:
        if (now := time.monotonic()) - self._read_at > _MAX_AGE_S:
            self._text, self._read_at = generate_latest(self._registry), now
        return self._text
