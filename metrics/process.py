"""The standard `process_*` families, from prometheus-client."""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial

_MAX_AGE_S = 1.0


class ProcessMetrics:
    """Reading /proc costs more than all the other families together, so a reading serves for a second."""

    def __init__(self) -> None:
        self._text = b""
        self._read_at = -math.inf

    def render(self) -> bytes:
        if (now := time.monotonic()) - self._read_at > _MAX_AGE_S:
            self._text, self._read_at = self._read(), now
        return self._text

    @cached_property
    def _read(self) -> Callable[[], bytes]:
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        return partial(generate_latest, registry)
