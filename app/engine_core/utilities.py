"""The methods that a frontend may call on an engine, under vLLM's names."""

import logging
from typing import Any

from app.engine_core.requests import adapter_of
from app.engine_core.run_state import PauseMode, RunState
from engine.core import Engine
from engine.duration import SECOND

logger = logging.getLogger(__name__)

PAUSING_METHODS = frozenset({"pause_scheduler", "pause_generation", "sleep"})  # answered once the pause is complete


class Utilities:
    """Every public method of this class is one of them."""

    def __init__(self, engine: Engine, state: RunState) -> None:
        self._engine = engine
        self._state = state
        self._tags_asleep: set[str] = set()
        self._loras: set[int] = set()
        self._weight_version = "default"
        self._profile_start: tuple[int, int] | None = None

    def get_supported_tasks(self) -> list[str]:
        return ["generate"]

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self._state.reset_prefix_cache(preempt_running=reset_running_requests)

    def reset_mm_cache(self) -> None:
        """Media are only hashed, so there is nothing to forget."""

    reset_encoder_cache = reset_mm_cache

    def pause_scheduler(self, mode: PauseMode = "abort", clear_cache: bool = True, *_: Any) -> None:
        self._state.pause(mode, clear_cache=clear_cache)

    def pause_generation(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        self._state.pause(mode, clear_cache=clear_cache)
        self._state.rejects_requests = mode != "keep"

    def resume_scheduler(self) -> None:
        self._state.resume()

    def is_scheduler_paused(self) -> bool:
        return not self._engine.scheduler.admitting

    def sleep(self, level: int = 1, mode: PauseMode = "abort", *_: Any) -> None:
        self._state.pause(mode, clear_cache=level > 0)
        if level > 0:
            self._tags_asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: list[str] | None = None) -> bool:
        self._tags_asleep -= self._tags_asleep if tags is None else set(tags)
        if not self._tags_asleep:
            self._state.resume()
        return not self._tags_asleep

    def is_sleeping(self) -> bool:
        return self.is_scheduler_paused() or bool(self._tags_asleep)

    def is_inference_ready(self) -> bool:
        return not self.is_sleeping()

    def check_health_generate(self) -> str:
        return "sleeping" if self.is_sleeping() else "busy" if self._engine.num_unfinished else "ok"

    def add_lora(self, lora_request: list[Any]) -> bool:
        self._loras.add(adapter_of(lora_request).id)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        was_loaded = lora_id in self._loras
        self._loras.discard(lora_id)
        return was_loaded

    def pin_lora(self, lora_id: int) -> bool:
        return lora_id in self._loras

    def list_loras(self) -> list[int]:
        return sorted(self._loras)

    def profile(self, is_start: bool = True, *_: Any) -> None:
        """There are no kernels to trace, so the profile is one line in the log."""
        state = self._state
        if is_start:
            self._profile_start = state.now(), state.num_passes
        elif self._profile_start:
            (time, num_passes), self._profile_start = self._profile_start, None
            logger.info("Profile: %d passes in %.3f s", state.num_passes - num_passes, (state.now() - time) / SECOND)

    def execute_dummy_batch(self) -> None:
        """Ranks here need not keep in step, so an empty pass has no effect."""

    def collective_rpc(self, *_: Any) -> list[None]:
        """The one worker's result."""
        return [None]

    def set_weight_version(self, version: str) -> None:
        self._weight_version = version

    def get_weight_version(self) -> str:
        return self._weight_version
