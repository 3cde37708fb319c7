"""Whether an engine runs, and its clock."""

from time import monotonic_ns
from typing import Literal, cast, get_args

from app.engine_core.messages import EventType
from app.engine_core.requests import CoreRequest
from engine.core import Engine

PauseMode = Literal["abort", "wait", "keep"]


class RunState:
    """Every pause stops admission. `abort` ends all requests, `wait` lets running ones end, and `keep` freezes them."""

    def __init__(self, engine: Engine, requests: dict[str, CoreRequest]) -> None:
        self._engine = engine
        self._requests = requests
        self._frozen_at: int | None = None
        self._time_frozen = 0
        self._clear_when_drained = False
        self.rejects_requests = False
        self.cache_was_reset = False  # since the last statistics
        self.num_passes = 0

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at is not None

    def now(self) -> int:
        """It stands still while frozen, so that no tokens are overdue afterwards."""
        return (self._frozen_at or monotonic_ns()) - self._time_frozen

    def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        if mode not in get_args(PauseMode):
            raise ValueError(f"Invalid pause mode: {mode}")
        self._thaw()
        self._engine.set_admitting(False, self.now())
        self._clear_when_drained |= clear_cache
        if mode == "keep":
            self._frozen_at = monotonic_ns()
        elif mode == "abort":
            self.abort_all()

    def complete_pause(self) -> bool:
        """Return whether it is over with: the engine has come to rest, or has been resumed."""
        if self._engine.scheduler.running and not self.is_frozen and not self._engine.scheduler.admitting:
            return False
        if self._clear_when_drained:
            self._clear_when_drained = False
            self.reset_prefix_cache(preempt_running=True)
        return True

    def resume(self) -> None:
        self._thaw()
        self._engine.set_admitting(True, self.now())
        self.rejects_requests = False

    def abort_all(self) -> None:
        now = self.now()
        for request in self._requests.values():
            self._engine.abort(request, now)
        self._engine.cut_pass_short(now)

    def reset_prefix_cache(self, *, preempt_running: bool) -> bool:
        preempted = cast("list[CoreRequest] | None", self._engine.reset_prefix_cache(preempt_running=preempt_running))
        for request in preempted or ():
            request.add_event(EventType.PREEMPTED, self.now())
        self.cache_was_reset |= preempted is not None
        return preempted is not None

    def _thaw(self) -> None:
        if self._frozen_at is not None:
            self._time_frozen += monotonic_ns() - self._frozen_at
            self._frozen_at = None
