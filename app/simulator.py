"""One simulated vLLM, or one rank of it. Whatever the API, admission, cancellation, metrics and events happen here."""

import uuid
from collections.abc import Callable
from random import Random
from time import monotonic_ns
from typing import cast

from app.api_keys import ApiKeys
from app.control.panel import ControlPanel
from app.datasets.reader import Dataset
from app.driver import WallClockDriver
from app.generation.admission import queue_refusal
from app.generation.factory import GenerationFactory
from app.generation.prompts import PromptBuilder
from app.generation.request import Choice, Generation
from app.lag import LagMeter
from app.models import ServedModels
from app.publishing import Publishers
from app.replies.writer import ReplyWriter
from app.reporting import Reporting
from app.settings.sections import Settings
from engine.duration import SECOND
from engine.factory import EngineSpec
from engine.results import StepResult
from engine.sequence import FinishReason
from tokenization.loader import LoadedModel


class Simulator:
    def __init__(
        self, settings: Settings, spec: EngineSpec, model: LoadedModel, dataset: Dataset | None, *, port: int, rank: int
    ) -> None:
        self.settings = settings
        self.port = port
        self.rank = rank
        self.ranks = {rank: self}  # all in this process
        self.engine_id = str(uuid.uuid4())
        self.spec = spec
        self.tokenizer = model.tokenizer
        self.tokenizes_remotely = model.render_service is not None
        self.models = ServedModels(settings.model)
        self.engine = spec.create_engine(self.rng_for("latency"))
        self.prompts = PromptBuilder(model, settings.tokenizer, spec.max_model_len)
        self.replies = ReplyWriter(model, settings, dataset, self.rng_for("replies"))
        self.generations = GenerationFactory(spec, self.engine, self.replies, settings.api)
        self.api_keys = ApiKeys(settings.server.api_key)
        self.control = ControlPanel(self)
        self.reporting = Reporting(spec, self.engine, self.models.base.name, rank)
        self.metrics = self.reporting.families
        self._recorder = self.reporting.recorder
        self._lag = LagMeter(self.engine, rank, self.metrics.lag)
        self._driver = WallClockDriver(self.engine, self._on_step)
        self.after_step: Callable[[], None] = lambda: None  # sends what the listeners have rendered
        self._awaited: dict[Choice, None] = {}
        self._publishers = Publishers(settings, self.engine, self.engine_id, port, rank)
        self.events_config = self._publishers.events_config

    def rng_for(self, purpose: str) -> Random:
        seed = self.settings.model.seed
        return Random(None if seed is None else f"{seed}/{self.rank}/{purpose}")

    def start(self, generation: Generation, listener: Callable[[Choice], None]) -> None:
        """Admit every choice or none. `listener` is told whenever one has new tokens or has finished."""
        self.control.refuse_if_asleep()
        if refusal := queue_refusal(self.engine, self.settings.api, len(generation.choices)):
            self.metrics.admission_rejections["max_num_queued_reqs"].value += 1
            raise refusal
        request = generation.request
        if histogram := self.metrics.render_duration.get(request.kind):
            histogram.observe((generation.ready_time - request.arrival_time) / SECOND)
        if media := request.prompts[0].media:
            self._recorder.record_media(item.identifier for item in media)
        for choice in generation.choices:
            if request.cache_hit_threshold and self._hit_rate(choice) < request.cache_hit_threshold:
                choice.finish_reason = FinishReason.CACHE_THRESHOLD
                self._record_finish(choice, monotonic_ns())
                listener(choice)
                continue
            choice.listener = listener
            self._awaited[choice] = None
            self.engine.add(choice)
        self._driver.wake()

    def cancel(self, generation: Generation) -> None:
        """The client has left. As in vLLM, the request then counts as neither finished nor aborted."""
        for choice in generation.choices:
            if choice.listener:
                self._forget(choice)
                self.engine.abort(choice, monotonic_ns())
                self._driver.wake()

    def abort(self, generation: Generation) -> None:
        """End a request with `abort` as its finish reason."""
        for choice in generation.choices:
            self.engine.abort(choice, monotonic_ns())
        self._driver.wake()

    def abort_all(self) -> None:
        """End every request at once, with `abort` as its finish reason."""
        now = monotonic_ns()
        for choice in self._awaited:
            self.engine.abort(choice, now)
        self.engine.cut_pass_short(now)
        self._driver.wake()

    def reset_prefix_cache(self, *, preempt_running: bool) -> bool:
        preempted = self.engine.reset_prefix_cache(preempt_running=preempt_running)
        self.metrics.preemptions.value += len(preempted or ())
        self._driver.wake()
        return preempted is not None

    def close(self) -> None:
        self._publishers.close()

    def _hit_rate(self, choice: Choice) -> float:
        cache = self.engine.cache
        return len(cache.find_hit(choice.tokens, choice.num_tokens - 1)) * cache.block_size / choice.num_tokens

    def _on_step(self, result: StepResult, now: int) -> None:
        """Metrics and events go out first, so that a client that has its reply finds them up to date."""
        finished = [choice for choice in cast("list[Choice]", result.finished) if choice.listener]
        self._recorder.record_step(result, now)
        for choice in finished:
            self._record_finish(choice, now)
        self._publishers.publish(result)
        for choice in cast("dict[Choice, None]", result.outputs):
            if choice.listener:
                choice.listener(choice)
        self.after_step()
        self._lag.record(result, monotonic_ns())
        for choice in finished:
            self._forget(choice)

    def _forget(self, choice: Choice) -> None:
        choice.listener = None
        self._awaited.pop(choice, None)

    def _record_finish(self, choice: Choice, now: int) -> None:
        self._recorder.record_finish(choice, now)
        group = choice.group
        group.num_finished += 1
        group.longest_reply = max(group.longest_reply, choice.num_output_tokens)
        if group.num_finished == group.n:
            self._recorder.record_parent_request(group.n, group.longest_reply)
