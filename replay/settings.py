"""Settings of a replay."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

RouterMode = Literal["round_robin", "least_loaded", "kv_router"]


class ReplaySettings(BaseModel, frozen=True, title="Replay"):
    num_workers: int = Field(default=1, ge=1, le=4096, description="Workers, each with its own scheduler and cache.")
    router_mode: RouterMode = Field(default="round_robin", description="How a request's worker is chosen.")
    trace_block_size: int = Field(default=512, ge=1, le=1 << 20, description="Tokens that one of hash_ids stands for.")
    arrival_speedup_ratio: float = Field(
        default=1.0, ge=1e-6, le=1e9, description="Divides the times between arrivals, and the delays of turns."
    )
    replay_concurrency: int | None = Field(
        default=None, ge=1, description="Keep this many sessions going, instead of following their timestamps."
    )
    report_json: Path | None = Field(default=None, description="Write the totals and distributions to this file.")
    report_jsonl: Path | None = Field(default=None, description="Write one JSON line per request to this file.")
    steps_out: Path | None = Field(
        default=None, description="Write one JSON line per forward pass to this file. For one worker only."
    )
