"""What a replay keeps: a record of each request, and counts of everything finer."""

from typing import Literal, NamedTuple

from engine.duration import MILLISECOND
from engine.results import StepResult
from engine.sequence import FinishReason, Sequence
from replay.trace import Turn


class RequestRecord(NamedTuple):
    """Times count from the first arrival. The fields are the keys of `--report-jsonl`."""

    id: str
    session_id: str | None
    terminal_status: Literal["completed", "cancelled", "rejected"]
    arrival_ms: float
    input_length: int
    output_length: int = 0
    worker: int | None = None
    admission_ms: float | None = None
    first_token_ms: float | None = None
    second_token_ms: float | None = None
    last_token_ms: float | None = None
    first_admission_reused_tokens: int = 0
    reused_tokens: int = 0
    num_preemptions: int = 0


class Results:
    def __init__(self, start: int, num_workers: int) -> None:
        self._start = start
        self.num_workers = num_workers
        self.requests: list[RequestRecord] = []  # in the order in which their ends were seen
        self.token_gaps: dict[int, int] = {}  # how often each occurred
        self.num_steps = 0
        self.num_preemptions = 0

    def add_step(self, result: StepResult) -> None:
        gaps = self.token_gaps
        for gap, times in result.token_gaps.items():
            gaps[gap] = gaps.get(gap, 0) + times
        for passes in result.passes:
            self.num_steps += len(passes.ends)
            self.num_preemptions += len(passes.batch.preempted)

    def add_rejection(self, turn: Turn, time: int) -> None:
        arrival_ms = (time - self._start) / MILLISECOND
        self.requests.append(RequestRecord(turn.id, turn.session_id, "rejected", arrival_ms, turn.prompt.length))

    def add_request(self, turn: Turn, seq: Sequence, worker: int) -> None:
        record = RequestRecord(
            turn.id,
            turn.session_id,
            "cancelled" if seq.finish_reason is FinishReason.ABORT else "completed",
            (seq.arrival_time - self._start) / MILLISECOND,
            seq.num_prompt_tokens,
            seq.num_output_tokens,
            worker,
            self._ms(seq.scheduled_time),
            self._ms(seq.first_token_time),
            self._ms(seq.second_token_time),
            self._ms(seq.last_token_time if seq.num_output_tokens else None),
            seq.num_cached_tokens,
            seq.num_reused_tokens,
            seq.num_preemptions,
        )
        self.requests.append(record)

    def _ms(self, time: int | None) -> float | None:
        return None if time is None else (time - self._start) / MILLISECOND
