"""Settings of a replay."""

from pathlib import Path

from pydantic import BaseModel, Field


class ReplaySettings(BaseModel, frozen=True, title="Replay"):
    steps_out: Path | None = Field(default=None, description="Write one JSON line per forward pass to this file.")
