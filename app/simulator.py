"""One simulated vLLM. Whatever the API, admission, cancellation, metrics and events happen here."""

import time
from collections.abc import Callable
from random import Random
from typing import cast

from app.driver import WallClockDriver
from app.errors import RequestError
from app.generation.factory import GenerationFactory
from app.generation.prompts import PromptBuilder
from app.generation.request import Choice, Generation
from app.models import ServedModels
from app.publishing import create_publisher, events_config
from app.replies.writer import ReplyWriter
from app.settings.dialects import engine_spec, reported_num_blocks
from app.settings.sections import Settings
from engine.duration import SECOND
from engine.results import StepResult
from metrics.families import Families
from metrics.recorder import Recorder
from tokenization.loader import LoadedModel


class Simulator:
    def __init__(self, settings: Settings, model: LoadedModel, *, port: int, rank: int = 0) -> None:
        self.settings = settings
        self.spec = spec = engine_spec(settings, model.max_model_len)
        self.tokenizer = model.tokenizer
        self.models = ServedModels(settings.model)
        self.events_config = events_config(settings, port)
        self.engine = spec.create_engine(self._rng("latency", rank), emit_events=self.events_config is not None)
        self.prompts = PromptBuilder(model, settings.tokenizer, spec.max_model_len)
        self.replies = ReplyWriter(model, settings.api.mode, self._rng("replies", rank))
        self.generations = GenerationFactory(spec, self.engine, self.replies, settings.api)
        self.metrics = Families(self.models.base.name, rank, spec.max_model_len, self._cache_config())
        self._recorder = Recorder(self.metrics, self.engine)
        self._driver = WallClockDriver(self.engine, self._on_step)
        self._awaited: set[Choice] = set()
        self._publisher = create_publisher(settings, self.events_config, rank) if self.events_config else None

    def start(self, generation: Generation, listener: Callable[[Choice], None]) -> None:
        """Admit every choice or none. `listener` is told whenever one has new tokens or has finished."""
        self._check_queue(len(generation.choices))
        request = generation.request
        self.metrics.render_duration[request.kind].observe((generation.ready_time - request.arrival_time) / SECOND)
        for choice in generation.choices:
            choice.listener = listener
            self._awaited.add(choice)
            self.engine.add(choice)
        self._driver.wake()

    def cancel(self, generation: Generation) -> None:
        """The client has left. As in vLLM, the request then counts as neither finished nor aborted."""
        for choice in generation.choices:
            if choice.listener:
                self._forget(choice)
                self.engine.abort(choice, time.monotonic_ns())
                self._driver.wake()

    def abort_all(self) -> None:
        """End every request, with `abort` as its finish reason."""
        now = time.monotonic_ns()
        for choice in self._awaited:
            self.engine.abort(choice, now)
        self._driver.wake()

    def reset_prefix_cache(self, *, preempt_running: bool) -> bool:
        preempted = self.engine.reset_prefix_cache(preempt_running=preempt_running)
        self.metrics.preemptions.value += len(preempted or ())
        self._driver.wake()
        return preempted is not None

    def render_metrics(self) -> str:
        self._recorder.refresh_gauges(time.time())
        return self.metrics.registry.render()

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def _check_queue(self, num_new: int) -> None:
        limits, scheduler = self.settings.api, self.engine.scheduler
        num_unfinished = self.engine.num_unfinished + num_new
        if limits.max_num_queued_reqs is not None and num_unfinished > limits.max_num_queued_reqs:
            self.metrics.admission_rejections["max_num_queued_reqs"].value += 1
            raise RequestError.of_status(503, "The engine is busy. Try again later, or on another instance.")
        if limits.max_waiting_queue_length is not None:
            # Requests that the next pass will admit never wait.
            num_placed = len(scheduler.running) if scheduler.waiting.sequences else scheduler.settings.max_num_seqs
            if num_unfinished - num_placed > limits.max_waiting_queue_length:
                self.metrics.admission_rejections["max_num_queued_reqs"].value += 1
                message = f"The waiting queue is full: it holds {limits.max_waiting_queue_length} requests."
                raise RequestError(message, status=429, kind="RateLimitError")

    def _on_step(self, result: StepResult, now: int) -> None:
        """Metrics and events go out first, so that a client that has its reply finds them up to date."""
        finished = [choice for choice in cast("list[Choice]", result.finished) if choice.listener]
        self._recorder.record_step(result, now)
        for choice in finished:
            self._record_finish(choice, now)
        if result.kv_events and self._publisher:
            self._publisher.publish([event for _, events in result.kv_events for event in events])
        for choice in cast("dict[Choice, None]", result.outputs):
            if choice.listener:
                choice.listener(choice)
        for choice in finished:
            self._forget(choice)

    def _forget(self, choice: Choice) -> None:
        choice.listener = None
        self._awaited.discard(choice)

    def _record_finish(self, choice: Choice, now: int) -> None:
        self._recorder.record_finish(choice, now)
        group = choice.group
        group.num_finished += 1
        group.longest_reply = max(group.longest_reply, choice.num_output_tokens)
        if group.num_finished == group.n:
            self._recorder.record_parent_request(group.n, group.longest_reply)

    def _rng(self, purpose: str, rank: int) -> Random:
        seed = self.settings.model.seed
        return Random(None if seed is None else f"{seed}/{rank}/{purpose}")

    def _cache_config(self) -> dict[str, str]:
        cache = self.settings.cache
        num_blocks = reported_num_blocks(self.settings, self.spec.max_model_len)
        config = {
            "block_size": cache.block_size,
            "cache_dtype": "auto",
            "enable_prefix_caching": cache.enable_prefix_caching,
            "kv_cache_size_tokens": num_blocks * cache.block_size,
            "num_cpu_blocks": None,
            "num_gpu_blocks": num_blocks,
            "num_gpu_blocks_override": cache.num_gpu_blocks_override,
            "prefix_caching_hash_algo": cache.prefix_caching_hash_algo,
        }
        return {name: str(value) for name, value in config.items()}
