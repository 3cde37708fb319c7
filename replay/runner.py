"""Drives one engine through a trace, jumping from each event to the next."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush

from engine.core import Engine
from engine.results import StepResult
from engine.sequence import FinishReason, Sequence
from kvcache.hashing import BlockHasher
from kvcache.scope import BASE_SCOPE, CacheScope, LoraAdapter
from kvcache.tokens import TokenBlocks
from replay.trace import TraceRequest

_END_OF_TIME = 2**128


class RecordedPlan:
    def __init__(self, token_ids: array[int]) -> None:
        self._token_ids = token_ids
        self._position = 0

    def take(self, count: int) -> tuple[array[int], None]:
        self._position += count
        return self._token_ids[self._position - count : self._position], None


@dataclass(slots=True)
class Totals:
    completed: int = 0
    cancelled: int = 0
    rejected: int = 0
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    duration: int = 0  # from the first arrival to the last token


class Replay:
    """With `on_step`, passes are run one at a time and it is shown each result."""

    def __init__(
        self,
        engine: Engine,
        hasher: BlockHasher,
        adapters: Mapping[str, LoraAdapter],
        on_step: Callable[[StepResult], None] | None = None,
    ) -> None:
        self._engine = engine
        self._hasher = hasher
        self._adapters = dict(adapters)
        self._on_step = on_step
        self._cancellations: list[tuple[int, int, Sequence]] = []
        self._first_arrival: int | None = None
        self._totals = Totals()

    def run(self, requests: Iterable[TraceRequest]) -> Totals:
        for request in requests:
            if self._first_arrival is None:
                self._first_arrival = request.arrival_time
            self._advance(request.arrival_time - 1)
            self._submit(request)
        self._advance(_END_OF_TIME)
        return self._totals

    def _submit(self, request: TraceRequest) -> None:
        room = self._engine.max_output_tokens(len(request.prompt_token_ids))
        if room < 1:
            self._totals.rejected += 1
            return
        seq = Sequence(
            request.id,
            TokenBlocks(request.prompt_token_ids[:], self._hasher, self._scope(request)),
            RecordedPlan(request.output_token_ids),
            min(len(request.output_token_ids), room),
            request.arrival_time,
            request.priority,
        )
        self._engine.add(seq)
        if request.cancel_time is not None:
            heappush(self._cancellations, (request.cancel_time, seq.order, seq))

    def _scope(self, request: TraceRequest) -> CacheScope:
        if request.lora is None:
            return CacheScope(None, request.cache_salt) if request.cache_salt else BASE_SCOPE
        # An adapter that no flag declared is taken as loaded, with its name for a path.
        unlisted = LoraAdapter(request.lora, request.lora, len(self._adapters) + 1)
        return CacheScope(self._adapters.setdefault(request.lora, unlisted), request.cache_salt)

    def _advance(self, until: int) -> None:
        while self._cancellations and self._cancellations[0][0] <= until:
            time, _, seq = heappop(self._cancellations)
            self._engine.abort(seq, time)
        while True:
            result = self._engine.step(until, max_work=1 if self._on_step else 1 << 20)
            self._count(result)
            if self._on_step:
                self._on_step(result)
            if result.wake_at is None or result.wake_at > until:
                return

    def _count(self, result: StepResult) -> None:
        totals = self._totals
        totals.output_tokens += result.num_generated_tokens
        for passes in result.passes:
            totals.steps += len(passes.ends)
            totals.preemptions += len(passes.batch.preempted)
        for seq in result.first_tokens:
            totals.prompt_tokens += seq.num_prompt_tokens
            totals.cached_tokens += seq.num_cached_tokens
        for seq in result.finished:
            if seq.finish_reason is FinishReason.ABORT:
                totals.cancelled += 1
            else:
                totals.completed += 1
            totals.duration = max(totals.duration, seq.last_token_time - (self._first_arrival or 0))
