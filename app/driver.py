"""Runs an engine on the wall clock, with one timer."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns

from engine.core import Engine
from engine.duration import MILLISECOND
from engine.results import StepResult

# Tokens computed per turn of the event loop. With no latency set, this is what lets cancellations and probes through.
MAX_WORK = 8192


class WallClockDriver:
    def __init__(self, engine: Engine, on_step: Callable[[StepResult, int], None]) -> None:
        self._engine = engine
        self._on_step = on_step
        self._timer: asyncio.TimerHandle | None = None
        self._woken = False

    def wake(self) -> None:
        """Step the engine once the event loop has dealt with whatever else is ready."""
        if not self._woken:
            self._woken = True
            if self._timer is not None:
                self._timer.cancel()
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._woken, self._timer = False, None
        now = monotonic_ns()
        result = self._engine.step(now, max_work=MAX_WORK, realtime=True)
        self._on_step(result, now)
        if result.wake_at is None or self._woken:
            return
        # The loop's timers count whole milliseconds. Rounding up keeps it from spinning through the last fraction.
        delay_ms = -((monotonic_ns() - result.wake_at) // MILLISECOND)
        if delay_ms > 0:
            self._timer = asyncio.get_running_loop().call_later(delay_ms / 1000, self._step)
        else:
            self.wake()
