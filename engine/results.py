"""What the engine reports."""

from dataclasses import dataclass, field

from engine.sequence import Sequence
from kvcache.events import KVEvent


@dataclass(slots=True)
class Batch:
    """The scheduler's decision for one forward pass."""

    scheduled: dict[Sequence, int]  # tokens to compute, in scheduling order
    admitted: list[Sequence]  # for the first time
    preempted: list[Sequence]


@dataclass(slots=True)
class Passes:
    """Forward passes, back to back, over one batch. There are several only while the batch just decodes."""

    batch: Batch
    start: int
    ends: list[int]


@dataclass(slots=True)
class StepResult:
    passes: list[Passes] = field(default_factory=list)  # those that ended
    outputs: dict[Sequence, None] = field(default_factory=dict)  # have new tokens or have finished
    first_tokens: list[Sequence] = field(default_factory=list)
    finished: list[Sequence] = field(default_factory=list)  # aborted ones too
    kv_events: list[tuple[int, list[KVEvent]]] = field(default_factory=list)  # by pass, with the time that it ended
    num_generated_tokens: int = 0
    # How often each value occurred: the time since a sequence's previous token, and the tokens in a round of outputs.
    token_gaps: dict[int, int] = field(default_factory=dict)
    iteration_tokens: dict[int, int] = field(default_factory=dict)
    wake_at: int | None = None  # when there is more to do; None means not before the next `add` or `abort`
