"""Runs an engine on the wall clock, with one timer."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from time import monotonic_ns

from app.alarm import Alarm, create_alarm
from engine.core import Engine
from engine.duration import MICROSECOND
from engine.results import StepResult

# Tokens computed per turn of the event loop. With no latency set, this is what lets cancellations and probes through.
MAX_WORK = 8192
# Waking up costs as much as several tokens do, so deadlines that are closer together than this share a step.
_LEAST_SLEEP = 300 * MICROSECOND


class WallClockDriver:
    def __init__(self, engine: Engine, on_step: Callable[[StepResult, int], None]) -> None:
        self._engine = engine
        self._on_step = on_step
        self._wake_at: int | None = None
        self._last_deadline_met = 0
        self._woken = False

    def wake(self) -> None:
        """Step the engine once the event loop has dealt with whatever else is ready."""
        if not self._woken:
            self._woken = True
            asyncio.get_running_loop().call_soon(self._step_when_woken)

    @cached_property
    def _alarm(self) -> Alarm:
        return create_alarm(self._step)

    def _step_when_woken(self) -> None:
        self._woken = False
        self._step()

    def _step(self) -> None:
        now, deadline = monotonic_ns(), self._wake_at
        try:
            result = self._engine.step(now, max_work=MAX_WORK, realtime=True)
            self._on_step(result, now)
        except BaseException:
            self._alarm.set(None)  # or it would ring for ever
            raise
        if deadline is not None and deadline <= now:
            self._last_deadline_met = now
        self._wake_at = wake_at = result.wake_at
        if wake_at is not None and wake_at > now:
            wake_at = max(wake_at, self._last_deadline_met + _LEAST_SLEEP)
        self._alarm.set(wake_at)
