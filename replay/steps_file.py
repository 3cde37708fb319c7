"""Writes `--steps-out`: one JSON line per forward pass."""

from typing import BinaryIO

import orjson

from engine.core import Engine
from engine.duration import MILLISECOND
from engine.results import StepResult
from engine.sequence import FinishReason, Sequence
from kvcache.wire import WireFormat


class StepWriter:
    """Takes the results of single passes.

    Under a per-request calculator a token takes effect after its pass. It is written with the next pass, or on a
    line that schedules nothing if the call that delivered it ran none.
    """

    def __init__(self, file: BinaryIO, engine: Engine) -> None:
        self._file = file
        self._engine = engine
        self._num_written: dict[Sequence, int] = {}

    def __call__(self, result: StepResult) -> None:
        outputs = self._take_outputs(result)
        if not result.passes and not outputs:
            return
        passes = result.passes[0] if result.passes else None
        start = passes.start if passes else max(seq.last_token_time for seq in result.outputs)
        line = {
            "start_ms": start / MILLISECOND,
            "scheduled": {seq.request_id: count for seq, count in passes.batch.scheduled.items()} if passes else {},
            "preempted": [seq.request_id for seq in passes.batch.preempted] if passes else [],
            "outputs": outputs,
            "cached_tokens": {seq.request_id: seq.num_cached_tokens for seq in result.first_tokens},
            "finished": [seq.request_id for seq in result.finished if seq.finish_reason is not FinishReason.ABORT],
            "running": len(self._engine.scheduler.running),
            "kv_usage": self._engine.cache.usage,
            "kv_events": [WireFormat().as_map(event) for _, events in result.kv_events for event in events],
        }
        self._file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    def _take_outputs(self, result: StepResult) -> dict[str, list[int]]:
        outputs = {}
        for seq in result.outputs:
            if token_ids := seq.output_token_ids(self._num_written.pop(seq, 0)):
                outputs[seq.request_id] = token_ids
            if seq.finish_reason is None:
                self._num_written[seq] = seq.num_output_tokens
        return outputs
