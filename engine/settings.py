"""Settings of the scheduler and of the latency models."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from engine.duration import Duration


class SchedulerSettings(BaseModel, frozen=True, title="Scheduler"):
    max_num_seqs: int = Field(default=256, ge=1, description="Most sequences that run at once.")
    max_num_batched_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Token budget of one pass. By default 8,192, or one full context if more and chunking is off.",
    )
    enable_chunked_prefill: bool = Field(default=True, description="Spread a long prompt over several passes.")
    long_prefill_token_threshold: int = Field(
        default=0, ge=0, description="Most tokens of one request in a pass that others share. 0 sets no limit."
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        default="fcfs", description="Order of admission and preemption. Under priority, lower numbers go first."
    )
    preemption_mode: Literal["lifo", "fifo"] = Field(
        default="lifo",
        description="Under fcfs, whether the newest running request is preempted, as in vLLM, or the oldest.",
    )
    max_loras: int = Field(default=1, ge=1, description="Most adapters among the running requests.")


class LatencySettings(BaseModel, frozen=True, title="Latency"):
    latency_calculator: Literal["", "constant", "per-token", "linear", "polynomial"] = Field(
        default="", description="How time is charged. Unset, it follows from the other latency settings."
    )
    time_to_first_token: Duration = Field(default=0, description="constant: prefill time, whatever the prompt.")
    time_to_first_token_std_dev: Duration = Field(default=0, description="Its standard deviation, at most 30%.")
    inter_token_latency: Duration = Field(default=0, description="constant, per-token: time between tokens.")
    inter_token_latency_std_dev: Duration = Field(default=0, description="Its standard deviation, at most 30%.")
    prefill_overhead: Duration = Field(default=0, description="per-token: fixed part of the prefill time.")
    prefill_time_per_token: Duration = Field(default=0, description="per-token: time per uncached prompt token.")
    prefill_time_std_dev: Duration = Field(default=0, description="per-token: standard deviation of the prefill time.")
    kv_cache_transfer_latency: Duration = Field(
        default=0, description="Time to receive a prefilled prompt's KV, whatever its length. Not for per-token."
    )
    kv_cache_transfer_latency_std_dev: Duration = Field(default=0, description="Its standard deviation, at most 30%.")
    kv_cache_transfer_time_per_token: Duration = Field(
        default=0, description="Time to receive KV, per prompt token. Not for constant."
    )
    kv_cache_transfer_time_std_dev: Duration = Field(default=0, description="Standard deviation of the whole transfer.")
    time_factor_under_load: float = Field(
        default=1.0,
        ge=1,
        le=1e6,
        description="constant, per-token: slowdown with max-num-seqs running, growing linearly from 1 with one.",
    )
    step_overhead: Duration = Field(default=0, description="linear: fixed time of a pass.")
    step_time_per_token: Duration = Field(default=0, description="linear: time per token computed in a pass.")
    step_time_per_context_token: Duration = Field(
        default=0, description="linear: time per token of context that a pass attends to."
    )
    speedup_ratio: float = Field(default=1.0, ge=1e-6, le=1e9, description="polynomial: divides the time of a pass.")
    decode_speedup_ratio: float = Field(
        default=1.0, ge=1e-6, le=1e9, description="polynomial: divides its decoding part once more."
    )

    @model_validator(mode="after")
    def _check_deviations(self) -> Self:
        for name in ("time_to_first_token", "inter_token_latency", "kv_cache_transfer_latency"):
            if 10 * getattr(self, f"{name}_std_dev") > 3 * getattr(self, name):
                flag = name.replace("_", "-")
                raise ValueError(f"{flag}-std-dev cannot be more than 30% of {flag}")
        return self

    @property
    def calculator(self) -> Literal["constant", "per-token", "linear", "polynomial"]:
        """The calculator in force."""
        if self.latency_calculator:
            return self.latency_calculator
        if self.step_overhead or self.step_time_per_token or self.step_time_per_context_token:
            return "linear"
        if self.speedup_ratio != 1 or self.decode_speedup_ratio != 1:
            return "polynomial"
        return "constant" if self.time_to_first_token else "per-token"

    @property
    def has_fixed_transfer_time(self) -> bool:
        if self.latency_calculator in ("constant", "per-token"):
            return self.latency_calculator == "constant"
        return self.kv_cache_transfer_latency > 0

    def in_force(self) -> list[str]:
        """The settings that were given a value and that the calculator reads."""
        return [name for name in self._given() if self._is_read(name)]

    def unused(self) -> list[str]:
        """The settings that were given a value but belong to another calculator."""
        return [name for name in self._given() if not self._is_read(name)]

    def _is_read(self, name: str) -> bool:
        transfer = "kv_cache_transfer_latency" if self.has_fixed_transfer_time else "kv_cache_transfer_time"
        return name.startswith((transfer, *_READ_BY[self.calculator]))

    def _given(self) -> list[str]:
        return list(self.model_dump(exclude_defaults=True, exclude={"latency_calculator"}))


_READ_BY = {
    "constant": ("time_to_first_token", "inter_token_latency", "time_factor_under_load"),
    "per-token": ("prefill_", "inter_token_latency", "time_factor_under_load"),
    "linear": ("step_",),
    "polynomial": ("speedup_ratio", "decode_speedup_ratio"),
}
