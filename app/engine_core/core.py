"""One engine core: takes a frontend's messages, steps the engine, and says what to send back."""

import logging
import uuid
from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from typing import Any, cast

from pydantic import ValidationError

from app.driver import MAX_WORK
from app.engine_core.messages import (
    FINISH_CODES,
    MALFORMED,
    AddRequest,
    Envelope,
    EventType,
    Output,
    SamplingParams,
    decode_token_ids,
)
from app.engine_core.reports import ready_response, scheduler_stats
from app.engine_core.requests import CoreConfig, CoreRequest
from app.engine_core.run_state import RunState
from app.engine_core.utilities import PAUSING_METHODS, Utilities
from app.lag import LagMeter
from app.logs import request_log
from app.publishing import Publishers
from app.settings.sections import Settings
from engine.duration import MILLISECOND, SECOND
from engine.factory import EngineSpec
from engine.results import StepResult
from engine.sequence import FinishReason

logger = logging.getLogger(__name__)


class EngineCore:
    """It has no sockets to the frontend. What it has to say collects in `outbox`, each with its client's index."""

    def __init__(self, settings: Settings, spec: EngineSpec, vocab_size: int, index: int) -> None:
        seed, chunk_size = settings.model.seed, settings.engine_core.output_token_chunk_size
        self.index = index
        self.engine = spec.create_engine(Random(None if seed is None else f"{seed}/{index}/latency"))
        self._lag = LagMeter(self.engine, index)
        self._shard = spec.shard
        self.engine.measures_passes = spec.shard is not None
        self._config = CoreConfig(index, str(uuid.uuid4()), seed, vocab_size, chunk_size, spec.create_hasher())
        self._publishers = Publishers(
            settings, self.engine, self._config.engine_id, settings.server.port + index, index
        )
        self.events_config = self._publishers.events_config
        self.ready_response = ready_response(settings, spec, self.engine, self._config, self.events_config)
        self._requests: dict[str, CoreRequest] = {}
        self._state = RunState(self.engine, self._requests)
        self._utilities = Utilities(self.engine, self._state)
        self._pausing_calls: list[tuple[int, int]] = []
        self.outbox: list[tuple[int, Envelope]] = []

    def add(self, add: AddRequest, frames: Sequence[bytes]) -> None:
        outcome = self._admit(add, frames)
        if isinstance(outcome, Output):
            if outcome.error:
                logger.warning("Refusing the request %s: %s", add.request_id, outcome.error["message"])
            self._finish_now(add.client_index, outcome)
            return
        self._requests[add.request_id] = outcome
        self.engine.add(outcome)
        request_log.info(
            "Request %s started on engine %d: %d prompt tokens", add.request_id, self.index, outcome.num_prompt_tokens
        )
        if add.abort_immediately:
            self.abort([add.request_id])

    def abort(self, request_ids: list[str]) -> None:
        """The answer does not wait for the engine, which may be in a long pass or frozen."""
        for request_id in request_ids:
            if request := self._requests.pop(request_id, None):
                self.engine.abort(request, self._state.now())
                self._log_end(request)
                aborted = Output(request_id, [], finish_reason=FINISH_CODES[FinishReason.ABORT])
                self._finish_now(request.client_index, aborted)

    def call(self, client_index: int, call_id: int, name: str, arguments: list[Any]) -> None:
        if name.startswith("_") or not hasattr(self._utilities, name):
            logger.warning("Answering the unknown utility call %s with nothing", name)
            self._answer(client_index, call_id, None)
            return
        try:
            result = getattr(self._utilities, name)(*arguments)
        except MALFORMED as error:
            self._post(client_index, utility_output=(call_id, f"Call to {name} method failed: {error}", None))
            return
        if name in PAUSING_METHODS:
            self._pausing_calls.append((client_index, call_id))
        else:
            self._answer(client_index, call_id, result)

    def step(self) -> int | None:
        """Return how long there is nothing to do for, or None if until the next message."""
        state = self._state
        if self._pausing_calls and state.complete_pause():
            for client_index, call_id in self._pausing_calls:
                self._answer(client_index, call_id, None)
            self._pausing_calls.clear()
        if state.is_frozen:
            if events := self.engine.cache.take_events():
                self._publishers.publish(StepResult(kv_events=[(state.now(), events)]))
            return None
        result = self.engine.step(state.now(), max_work=MAX_WORK, realtime=True)
        self._lag.record(result, state.now())
        self._publishers.publish(result)
        if result.outputs or result.passes or result.admitted or state.cache_was_reset:
            self._report(result)
        if self._pausing_calls and not self.engine.scheduler.running:
            return 0
        return None if result.wake_at is None else result.wake_at - state.now()

    def forget_frontend(self) -> None:
        """Its requests end, and a pause of its making too. The cache stays."""
        self._state.abort_all()
        self._requests.clear()
        self._pausing_calls.clear()
        self._utilities.wake_up()
        self.step()
        self.outbox.clear()

    def close(self) -> None:
        self._publishers.close()

    def _admit(self, add: AddRequest, frames: Sequence[bytes]) -> CoreRequest | Output:
        request_id = add.request_id
        if request_id in self._requests:
            return Output.failure(request_id, "A request with this id is already running.")
        if add.sampling_params is None:
            return Output.failure(request_id, "The request has no sampling parameters; only generation is supported.")
        if self._state.rejects_requests:
            return Output.failure(request_id, "Generation is paused.", "engine_paused", retryable=True)
        try:
            params = SamplingParams.model_validate(add.sampling_params)
            prompt = decode_token_ids(add.prompt_token_ids, frames)
            if not prompt or (room := self.engine.max_output_tokens(len(prompt))) < 1:
                longest = self.engine.scheduler.max_sequence_length - 1
                return Output.failure(request_id, f"The prompt has {len(prompt)} tokens; it must have 1 to {longest}.")
            if params.max_tokens == 0:
                return Output(request_id, [], finish_reason=FINISH_CODES[FinishReason.LENGTH])
            return CoreRequest(add, params, prompt, room, self._config, self._state.now())
        except ValidationError as error:
            first = error.errors()[0]
            return Output.failure(
                request_id, f"{'.'.join(['sampling_params', *map(str, first['loc'])])}: {first['msg']}"
            )
        except MALFORMED as error:
            return Output.failure(request_id, f"The request is malformed: {error!r}")

    def _report(self, result: StepResult) -> None:
        """The statistics ride on the last message of the step."""
        for request in cast("list[CoreRequest]", result.admitted):
            request.add_event(EventType.SCHEDULED, request.scheduled_time or 0)
        for passes in result.passes:
            self._state.num_passes += len(passes.times)
            for request in cast("list[CoreRequest]", passes.batch.preempted):
                request.add_event(EventType.PREEMPTED, passes.start)
        *earlier, (client_index, last) = self._messages(result) or [(0, self._envelope())]
        stats = scheduler_stats(self.engine, result, was_reset=self._state.cache_was_reset)
        if self._shard and result.passes:
            stats["perf_stats"] = self._shard.estimate(result.work())._asdict()
        self._state.cache_was_reset = False
        self.outbox += [*earlier, (client_index, last._replace(scheduler_stats=stats))]

    def _messages(self, result: StepResult) -> list[tuple[int, Envelope]]:
        """A client gets one message for each round of tokens."""
        by_client: dict[int, list[list[tuple[Any, ...]]]] = {}
        for request in cast("dict[CoreRequest, None]", result.outputs):
            if self._requests.get(request.request_id) is request:
                by_client.setdefault(request.client_index, []).append(request.take_outputs())
                if request.finish_reason:
                    del self._requests[request.request_id]
                    self._log_end(request)
        messages, time = [], self._state.now() / SECOND
        for client_index, columns in by_client.items():
            for row in zip_longest(*columns):
                outputs = list(filter(None, row))
                finished = [out[0] for out in outputs if type(out) is Output and out.finish_reason is not None]
                messages.append((client_index, Envelope(self.index, outputs, None, time, None, finished or None)))
        return messages

    def _answer(self, client_index: int, call_id: int, result: Any) -> None:
        self._post(client_index, utility_output=(call_id, None, (None, result)))

    def _finish_now(self, client_index: int, output: Output) -> None:
        self._post(client_index, outputs=[output], finished_requests=[output.request_id])

    def _post(self, client_index: int, **fields: Any) -> None:
        self.outbox.append((client_index, self._envelope(**fields)))

    def _envelope(self, **fields: Any) -> Envelope:
        return Envelope(self.index, timestamp=self._state.now() / SECOND, **fields)

    def _log_end(self, request: CoreRequest) -> None:
        request_log.info(
            "Request %s ended on engine %d: %d cached tokens, %d generated, %s, %.1f ms",
            request.request_id,
            self.index,
            request.num_cached_tokens,
            request.num_output_tokens,
            request.finish_reason or FinishReason.ABORT,
            (self._state.now() - request.arrival_time) / MILLISECOND,
        )
