"""Files that tell what happened and when, one JSON object a line."""

from collections.abc import Sequence
from itertools import count
from typing import Any, BinaryIO, cast

import orjson

from engine.duration import MILLISECOND, SECOND
from engine.results import StepResult
from engine.sequence import FinishReason
from kvcache.wire import WireFormat
from replay.requests import Request
from replay.workers import Leg, Watcher, Worker

ARTIFACT_NAMES = ("requests.jsonl", "output_signals.jsonl", "kv_events.jsonl")
_TIERS = {"GPU": "device", "CPU": "host_pinned"}


def write_line(file: BinaryIO, line: dict[str, Any]) -> None:
    file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))


class ArtifactWriter(Watcher):
    def __init__(self, files: Sequence[BinaryIO], workers: list[Worker], *, keeps_token_ids: bool) -> None:
        self._requests, self._signals, self._events = files
        self._keeps_token_ids = keeps_token_ids
        self._num_written: dict[Leg, int] = {}
        for worker in workers:
            worker.engine.cache.emit_events = True

    def on_rejection(self, request: Request) -> None:
        signal = _signal(request.arrival_time, None, request.turn.id)
        write_line(self._signals, signal | {"completed": True, "rejected": True})

    def on_submit(self, leg: Leg) -> None:
        num_blocks = leg.num_prompt_tokens // leg.tokens.hasher.block_size
        line = _stamp(leg.arrival_time, leg.worker) | {
            "uuid": leg.request_id,
            "scheduled_ready_at_ms": leg.request.arrival_time / MILLISECOND,
            "input_length": leg.num_prompt_tokens,
            "output_length": leg.request.turn.output.length,
            "block_hashes": leg.tokens.keys(num_blocks)[:num_blocks],
        }
        write_line(self._requests, line)

    def on_step(self, worker: Worker, result: StepResult, now: int) -> None:
        for time, events in result.kv_events:
            for event in map(WireFormat().as_map, events):
                if not self._keeps_token_ids:
                    event.pop("token_ids", None)
                    event.pop("extra_keys", None)
                tier = _TIERS[event["medium"]]
                write_line(self._events, _stamp(time, worker) | {"storage_tier": tier, "event": event})
        for leg in cast("dict[Leg, None]", result.outputs):
            self._write_signals(leg, now)

    def _write_signals(self, leg: Leg, now: int) -> None:
        """One for each token. A request that ends without a new token gets one all the same."""
        reply, start = leg.request.turn.output, self._num_written.pop(leg, 0)
        token_ids = reply.spell(start, min(leg.num_output_tokens, reply.length))
        blank = _signal(now, leg.worker, leg.request_id)
        signals = [blank | {"token_id": token_id} for token_id in token_ids] or [blank]
        if not start and leg.num_output_tokens:
            signals[0]["cached_tokens"] = leg.num_cached_tokens
        if leg.finish_reason:
            signals[-1] |= {"completed": True, "cancelled": leg.finish_reason is FinishReason.ABORT}
        else:
            self._num_written[leg] = leg.num_output_tokens
        for signal in signals:
            write_line(self._signals, signal)


class ForwardPassWriter(Watcher):
    def __init__(self, file: BinaryIO, workers: list[Worker]) -> None:
        self._file = file
        self._counters = {worker: count() for worker in workers}
        for worker in workers:
            worker.engine.measures_passes = True

    def on_step(self, worker: Worker, result: StepResult, now: int) -> None:
        for passes in result.passes:
            for time, load in passes.loads():
                metrics = load.as_metrics(worker.name, 0, next(self._counters[worker]), time / SECOND)
                write_line(self._file, {"timestamp_us": _microseconds(passes.end)} | metrics)


def _stamp(time: int, worker: Worker | None) -> dict[str, Any]:
    return {"timestamp_us": _microseconds(time), "worker": worker and worker.name}


def _microseconds(time: int) -> int:
    return min(time // 1000, 2**63 - 1)  # the most that readers of JSON take for an integer


def _signal(time: int, worker: Worker | None, request_id: str) -> dict[str, Any]:
    flags = dict.fromkeys(("completed", "rejected", "cancelled"), False)
    return _stamp(time, worker) | {"uuid": request_id, "token_id": None, "cached_tokens": None} | flags
