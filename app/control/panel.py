"""The controls of one running simulator: changed settings, injected failures, and sleep."""

from __future__ import annotations

import logging
from dataclasses import replace
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from app.control.configuration import with_changes
from app.control.failures import random_failure
from app.errors import RequestError
from engine.factory import SpecError
from engine.latency.base import draw_delay

if TYPE_CHECKING:
    from app.simulator import Simulator

logger = logging.getLogger(__name__)

_SLEEP_STATES = {1: "weights_offloaded", 2: "discard_all"}  # by level; level 0 only pauses


class ControlPanel:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._rng = simulator.rng_for("control")
        self.started_at = monotonic_ns()
        self.is_sleeping = False
        self._tags_asleep: set[str] = set()

    @property
    def time_until_ready(self) -> int:
        return max(0, self.started_at + self._simulator.settings.server.startup_duration - monotonic_ns())

    @property
    def is_ready(self) -> bool:
        return not self.time_until_ready

    def change_settings(self, changes: dict[str, Any]) -> None:
        """All of them, or none."""
        simulator = self._simulator
        settings = with_changes(simulator.settings, changes)
        if settings.latency != simulator.settings.latency:
            try:
                spec = replace(simulator.spec, latency=settings.latency)
            except SpecError as error:
                raise RequestError(str(error)) from None
            simulator.engine.latency = spec.create_latency_model(simulator.rng_for("latency"))
        simulator.settings = settings
        logger.info("Settings changed: %s", ", ".join(changes) or "none")
        if unused := settings.latency.unused():
            logger.warning("The %s calculator does not read %s", settings.latency.calculator, ", ".join(unused))

    def maybe_fail(self) -> None:
        simulator = self._simulator
        failures = simulator.settings.failures
        if failures.fail_next_requests:
            one_less = failures.model_copy(update={"fail_next_requests": failures.fail_next_requests - 1})
            simulator.settings = replace(simulator.settings, failures=one_less)
        elif not failures.failure_injection_rate or self._rng.random() * 100 >= failures.failure_injection_rate:
            return
        raise random_failure(failures, simulator.settings.model.model, self._rng)

    def image_delay(self, *, asked: bool) -> int | None:
        """How long a chat reply's image takes, or None if it has none."""
        media = self._simulator.settings.media
        if media.omni and (asked or self._rng.random() * 100 < media.image_emission_rate):
            return draw_delay(media.time_to_generate_image, media.time_to_generate_image_std_dev, self._rng)
        return None

    def sleep(self, level: int) -> None:
        """Discard the cache. As in vLLM, requests are aborted and refused, unless the settings say to serve on."""
        simulator = self._simulator
        if not simulator.settings.sleep.serve_while_asleep:
            simulator.abort_all()
        if level:
            simulator.reset_prefix_cache(preempt_running=True)
            simulator.engine.cache.enable_caching = False
            self._tags_asleep = {"weights", "kv_cache"}
        self.is_sleeping = True
        self._show_state(_SLEEP_STATES.get(level))

    def wake_up(self, tags: list[str]) -> None:
        """vLLM wakes once every part has. llm-d-inference-sim wakes at any tag, with the cache only at its own."""
        settings = self._simulator.settings
        self._tags_asleep -= set(tags or self._tags_asleep)
        if "kv_cache" not in self._tags_asleep:
            self._simulator.engine.cache.enable_caching = settings.cache.enable_prefix_caching
        if settings.sleep.serve_while_asleep or not self._tags_asleep:
            self.is_sleeping = False
            self._show_state("awake")

    def refuse_if_asleep(self) -> None:
        if self.is_sleeping and not self._simulator.settings.sleep.serve_while_asleep:
            raise RequestError("The engine is asleep; see /wake_up.", status=503, kind="ServiceUnavailableError")

    def _show_state(self, current: str | None) -> None:
        for state, gauge in self._simulator.metrics.sleep_state.items():
            gauge.value = int(state == current)
