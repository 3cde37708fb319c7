"""Drives the workers through a trace, jumping from each event to the next."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import cast

from engine.core import Engine
from engine.results import StepResult
from engine.sequence import Sequence
from kvcache.hashing import BlockHasher
from kvcache.scope import BASE_SCOPE, CacheScope, LoraAdapter
from kvcache.tokens import TokenBlocks
from replay.results import Results
from replay.routers import Router
from replay.settings import ReplaySettings
from replay.trace import Turn

_END_OF_TIME = 2**128
_BULK_WORK = 1 << 20


class RecordedPlan:
    def __init__(self, token_ids: array[int]) -> None:
        self._token_ids = token_ids
        self._position = 0

    def take(self, count: int) -> tuple[array[int], None]:
        self._position += count
        return self._token_ids[self._position - count : self._position], None


class _Request(Sequence):
    __slots__ = ("later_turns", "turn")
    turn: Turn
    later_turns: list[Turn]


class _Worker:
    def __init__(self, index: int, engine: Engine) -> None:
        self.index = index
        self.engine = engine
        self.wake_at = _END_OF_TIME
        self.cancellations: list[tuple[int, int, Sequence]] = []

    @property
    def next_event(self) -> int:
        return min(self.wake_at, self.cancellations[0][0]) if self.cancellations else self.wake_at


class Replay:
    """With `on_step`, passes are run one at a time and it is shown each result."""

    def __init__(
        self,
        settings: ReplaySettings,
        engines: list[Engine],
        router: Router,
        hasher: BlockHasher,
        adapters: Mapping[str, LoraAdapter],
        on_step: Callable[[StepResult], None] | None = None,
    ) -> None:
        self._settings = settings
        self._workers = [_Worker(index, engine) for index, engine in enumerate(engines)]
        self._router = router
        self._hasher = hasher
        self._adapters = dict(adapters)
        self._on_step = on_step
        self._arrivals: list[tuple[int, int, list[Turn]]] = []  # a heap; the first of the turns is the one that arrives
        self._serial_numbers = count()
        self._unstarted: deque[list[Turn]] = deque()

    def run(self, sessions: list[list[Turn]]) -> Results:
        concurrency = self._settings.replay_concurrency
        start = 0 if concurrency else sessions[0][0].timestamp or 0
        self._results = Results(start, len(self._workers))
        self._unstarted.extend(sessions[concurrency:] if concurrency else ())
        for turns in sessions[:concurrency]:
            self._expect(start if concurrency else start + self._scaled((turns[0].timestamp or 0) - start), turns)
        if concurrency or any(len(turns) > 1 for turns in sessions):
            self._run_closed_loop()
        else:
            self._run_open_loop()
        return self._results

    def _run_open_loop(self) -> None:
        """Arrivals are known beforehand, so a worker runs in bulk, and only when someone needs its state."""
        while self._arrivals:
            time, _, turns = heappop(self._arrivals)
            for worker in self._workers if self._router.observes else ():
                self._advance(worker, time - 1)
            self._submit(time, turns)
        for worker in self._workers:
            self._advance(worker, _END_OF_TIME - 1)

    def _run_closed_loop(self) -> None:
        """Any pass may end a request and so cause an arrival at any worker. All therefore keep to one order of time."""
        while True:
            worker = min(self._workers, key=lambda worker: worker.next_event)
            if self._arrivals and self._arrivals[0][0] <= worker.next_event:
                time, _, turns = heappop(self._arrivals)
                self._submit(time, turns)
            elif worker.next_event < _END_OF_TIME:
                self._step(worker, worker.next_event, max_work=1)
            else:
                return

    def _submit(self, time: int, turns: list[Turn]) -> None:
        turn = turns[0]
        room = self._workers[0].engine.max_output_tokens(turn.prompt.length)
        if room < 1 or not turn.prompt.length or not turn.output.length:
            self._results.add_rejection(turn, time)
            self._follow(turns[1:], time)
            return
        max_tokens = min(turn.output.length, room)
        tokens = TokenBlocks(turn.prompt.expand(), self._hasher, self._scope(turn))
        plan = RecordedPlan(turn.output._replace(length=max_tokens).expand())
        request = _Request(turn.id, tokens, plan, max_tokens, time, turn.priority)
        request.turn, request.later_turns = turn, turns[1:]
        worker = self._workers[self._router.choose(request)]
        self._advance(worker, time - 1)
        worker.engine.add(request)
        worker.wake_at = min(worker.wake_at, time)
        if turn.patience is not None:
            heappush(worker.cancellations, (time + self._scaled(turn.patience), request.order, request))

    def _advance(self, worker: _Worker, until: int) -> None:
        while worker.next_event <= until:
            self._step(worker, until, max_work=1 if self._on_step else _BULK_WORK)

    def _step(self, worker: _Worker, until: int, max_work: int) -> None:
        while worker.cancellations and worker.cancellations[0][0] <= until:
            time, _, seq = heappop(worker.cancellations)
            worker.engine.abort(seq, time)
        result = worker.engine.step(until, max_work=max_work)
        worker.wake_at = _END_OF_TIME if result.wake_at is None else result.wake_at
        self._router.observe(worker.index, result)
        self._results.add_step(result)
        if self._on_step:
            self._on_step(result)
        for request in cast("list[_Request]", result.finished):
            self._results.add_request(request.turn, request, worker.index)
            self._follow(request.later_turns, until)

    def _follow(self, later_turns: list[Turn], now: int) -> None:
        """A turn has ended: its session goes on, or gives its place to the next."""
        if later_turns:
            self._expect(now + self._scaled(later_turns[0].delay), later_turns)
        elif self._unstarted:
            self._expect(now, self._unstarted.popleft())

    def _expect(self, time: int, turns: list[Turn]) -> None:
        heappush(self._arrivals, (time, next(self._serial_numbers), turns))

    def _scaled(self, duration: int) -> int:
        ratio = self._settings.arrival_speedup_ratio
        return duration if ratio == 1 else round(duration / ratio)

    def _scope(self, turn: Turn) -> CacheScope:
        if turn.lora is None:
            return CacheScope(None, turn.cache_salt) if turn.cache_salt else BASE_SCOPE
        # An adapter that no flag declared is taken as loaded, with its name for a path.
        unlisted = LoraAdapter(turn.lora, turn.lora, len(self._adapters) + 1)
        return CacheScope(self._adapters.setdefault(turn.lora, unlisted), turn.cache_salt)
