"""Settings of the simulated hardware."""

from pydantic import BaseModel, Field


class HardwareSettings(BaseModel, frozen=True, title="Hardware"):
    tensor_parallel_size: int = Field(
        default=1, ge=1, le=1024, description="GPUs that one worker's model is split over."
    )
