"""The engine's loop: take in what is due, schedule a pass, let its time go by, hand out its tokens."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate, islice, takewhile
from operator import sub

from engine.latency import LatencyModel
from engine.results import Batch, Passes, StepResult
from engine.scheduler import Scheduler
from engine.sequence import FinishReason, Sequence
from engine.timers import Timers, fall_in_step

_PLAN_AHEAD = 64


class Engine:
    """Its history depends on what was added and aborted and when, not on how often `step` is called.

    The engine keeps its own clock, which never passes the `now` that it is given. Every deadline is reckoned from an
    earlier deadline, so a driver that calls late gets its tokens late, but the lateness never adds up.
    """

    def __init__(self, scheduler: Scheduler, latency: LatencyModel) -> None:
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.latency = latency
        self._clock = -sys.maxsize
        self._inbox: deque[tuple[int, Callable[[Sequence, StepResult], None], Sequence]] = deque()
        self._timers = Timers()
        self._in_flight: Passes | None = None
        self._stalled = False  # the last attempt scheduled nothing, and nothing has happened since
        self._num_added = 0
        self.num_unfinished = 0

    def max_output_tokens(self, num_prompt_tokens: int) -> int:
        """The most that can follow such a prompt. Below 1, the prompt can never run."""
        return self.scheduler.max_sequence_length - num_prompt_tokens

    def add(self, seq: Sequence) -> None:
        """Queue a sequence for the first pass that starts at or after its arrival."""
        assert 0 < seq.max_tokens <= self.max_output_tokens(seq.num_prompt_tokens)
        seq.order = self._num_added
        self._num_added += 1
        self.num_unfinished += 1
        self._inbox.append((seq.arrival_time, self._enqueue, seq))

    def abort(self, seq: Sequence, now: int) -> None:
        """End a sequence before the first pass that starts at or after `now`, unless it has ended by then."""
        self._inbox.append((now, self._abort, seq))

    def reset_prefix_cache(self, *, preempt_running: bool = False) -> list[Sequence] | None:
        """Forget every cached block. Return the sequences preempted for it, or None if running ones prevent it."""
        preempted = list(reversed(self.scheduler.running)) if preempt_running else []
        for seq in preempted:
            self.scheduler.preempt(seq)
            self._timers.discard(seq)
        self._stalled = False
        return preempted if self.cache.reset() else None

    def set_admitting(self, admitting: bool, now: int) -> None:
        """While it is off, waiting sequences stay in the queue."""
        self.scheduler.admitting, self._stalled = admitting, False
        if not self.scheduler.running:
            self._clock = max(self._clock, now)  # or they would be admitted as of when they arrived

    def cut_pass_short(self, now: int) -> None:
        """Have the pass in flight end now, and make no tokens, because all its sequences are being aborted."""
        if self._in_flight is not None and self._in_flight.ends[0] > now:
            self._in_flight.ends[0] = now
            self._in_flight.batch.scheduled.clear()

    def step(self, now: int, *, max_work: int = sys.maxsize, realtime: bool = False) -> StepResult:
        """Do everything that is due by `now`, or stop after the pass that brings the tokens computed to `max_work`.

        Where passes take no time, each deadline gets a pass of its own. A wall clock cannot tell close deadlines
        apart, so in `realtime` one pass serves all that are due, and a crowd of sequences falls in step.
        """
        result = StepResult()
        while max_work > 0:
            if self._in_flight is None:
                start = self._next_start()
                if start is None or start > now:
                    break
                self._clock = start
                self._take_in(now if realtime and not self.latency.times_passes else start, realtime, result)
                if not self.latency.nominal_gap and (work := self._run_decode_passes(now, max_work, result)):
                    max_work -= work
                    continue
                batch = self.scheduler.schedule(self._clock)
                self._stalled = not (batch.scheduled or batch.preempted)
                if self._stalled:
                    max_work -= len(result.outputs) if realtime else 0  # coasting is work too
                    continue
                for seq in batch.preempted:
                    self._timers.discard(seq)
                self._in_flight = Passes(batch, self._clock, [self._clock + self.latency.pass_time(batch)])
            if self._in_flight.ends[0] > now:
                break
            max_work -= max(1, sum(self._in_flight.batch.scheduled.values()))
            self._end_pass(self._in_flight, realtime, result)
        if self._in_flight is not None:
            result.wake_at = self._in_flight.ends[0]
        else:
            result.wake_at = self._next_start()
            if events := self.cache.take_events():
                result.kv_events.append((now, events))
        return result

    def _next_start(self) -> int | None:
        if self.scheduler.ready or (self.scheduler.waiting.sequences and not self._stalled):
            return self._clock
        due = self._next_due()
        return due if due is None else max(due, self._clock)

    def _next_due(self) -> int | None:
        """When the next arrival, abort or end of a delay is due."""
        timer = self._timers.next_time()
        if not self._inbox:
            return timer
        return self._inbox[0][0] if timer is None else min(timer, self._inbox[0][0])

    def _take_in(self, horizon: int, realtime: bool, result: StepResult) -> None:
        woken: list[Sequence] = []
        num_due = 0
        for time, cohort in self._timers.pop_due(horizon):
            self._clock = max(self._clock, time)
            num_due += len(cohort)
            woken += self._coast(cohort, time, result) if realtime else cohort
        if num_due:
            self.scheduler.ready |= dict.fromkeys(woken)
            self._emit(woken, result, num_due)
        inbox = self._inbox
        while inbox and inbox[0][0] <= horizon:
            time, handle, seq = inbox.popleft()
            if time > self._clock:
                self._clock = time
            handle(seq, result)

    def _coast(self, cohort: dict[Sequence, None], time: int, result: StepResult) -> list[Sequence]:
        """Most tokens are no sequence's first or last, and neither start nor fill a block, so the scheduler has nothing
        to decide. Hand those out and start their next delay in one go; return the other sequences.
        """
        gap = self.latency.nominal_gap
        others, due_time = [], time + gap
        for seq in cohort:
            if seq.num_tokens < seq.coast_until:
                seq.num_tokens = seq.num_computed_tokens = seq.num_tokens + 1
                seq.last_token_time, seq.due_time = time, due_time
            else:
                others.append(seq)
        for seq in others:
            del cohort[seq]
        if cohort:
            result.outputs |= cohort
            _tally(result.token_gaps, [(gap, len(cohort))])
            self._timers.add_cohort(cohort, due_time)
        return others

    def _enqueue(self, seq: Sequence, result: StepResult) -> None:
        self.scheduler.waiting.add(seq)

    def _abort(self, seq: Sequence, result: StepResult) -> None:
        if seq.finish_reason is None:
            self._timers.discard(seq)
            self._finish(seq, FinishReason.ABORT, result)

    def _finish(self, seq: Sequence, reason: FinishReason | None, result: StepResult) -> None:
        seq.finish_reason = reason
        self.scheduler.remove(seq)
        self.num_unfinished -= 1
        result.outputs[seq] = None
        result.finished.append(seq)

    def _end_pass(self, passes: Passes, realtime: bool, result: StepResult) -> None:
        self._in_flight = None
        self._clock = end = passes.ends[0]
        result.passes.append(passes)
        if events := self.cache.take_events():
            result.kv_events.append((end, events))
        latency, ready, num_running = self.latency, self.scheduler.ready, len(self.scheduler.running)
        undelayed, sleep = [], self._timers.add
        for seq in passes.batch.scheduled:
            if seq.num_computed_tokens < seq.num_tokens:
                continue
            if seq.num_prefill_tokens:
                if seq.remote_prefill and not seq.num_preemptions:
                    seq.due_time = end + latency.transfer_delay(seq.num_prompt_tokens)
                else:
                    seq.due_time = end + latency.prefill_delay(seq.num_prefill_tokens, num_running)
                seq.num_prefill_tokens = seq.coast_until = 0
            elif latency.nominal_gap:
                seq.due_time = seq.last_token_time + latency.decode_delay(num_running)
                if realtime and latency.is_steady:
                    moved = not seq.in_step and fall_in_step(seq, latency.nominal_gap, num_running)
                    seq.coast_until = 0 if moved else min(seq.table.covered_tokens, seq.num_planned_tokens - 1)
            else:
                seq.due_time = end
            if seq.due_time > end:
                del ready[seq]
                sleep(seq)
            else:
                undelayed.append(seq)
        if undelayed:
            self._emit(undelayed, result, len(undelayed))

    def _emit(self, seqs: Collection[Sequence], result: StepResult, num_tokens: int) -> None:
        """Give each sequence its next token, at its `due_time`, in a round that generates `num_tokens` in all."""
        outputs, gaps = result.outputs, result.token_gaps
        result.num_generated_tokens += num_tokens
        for seq in seqs:
            if seq.num_tokens == seq.num_planned_tokens:
                seq.plan_ahead(_PLAN_AHEAD)
            if seq.first_token_time is None:
                seq.first_token_time = seq.due_time
                num_stored = min(seq.table.num_cached_blocks * self.cache.block_size, seq.num_prompt_tokens)
                seq.num_cache_creation_tokens = max(0, num_stored - seq.num_cached_tokens)
                num_tokens += seq.num_prompt_tokens - seq.num_cached_tokens
                result.first_tokens.append(seq)
            else:
                gap = seq.due_time - seq.last_token_time
                gaps[gap] = gaps.get(gap, 0) + 1
                if seq.second_token_time is None:
                    seq.second_token_time = seq.due_time
            seq.last_token_time = seq.due_time
            seq.num_tokens += 1
            outputs[seq] = None
            if seq.num_tokens == seq.final_length:
                self._finish(seq, seq.planned_finish_reason, result)
        _tally(result.iteration_tokens, [(num_tokens, 1)])

    def _run_decode_passes(self, now: int, max_work: int, result: StepResult) -> int:
        """Run many passes at the cost of a few, if all they do is decode. Return the tokens computed."""
        seqs = list(self.scheduler.ready)
        count = self.scheduler.count_decode_passes(max_work // len(seqs)) if seqs else 0
        if count < 2:
            return 0
        start, next_due = self._clock, self._next_due()
        until = now if next_due is None else min(now, next_due)
        times = self.latency.decode_pass_times(len(seqs), sum([seq.num_tokens for seq in seqs]))
        ends = list(takewhile(until.__ge__, islice(accumulate(times, initial=start), 1, count + 1)))
        count = len(ends)
        if count < 2:
            return 0
        for seq in seqs:
            if seq.num_planned_tokens - seq.num_tokens < count:
                count = min(count, seq.plan_ahead(count))  # the first sequence to finish ends the run
        del ends[count:]

        result.kv_events += [(ends[index], events) for index, events in self.scheduler.schedule_decode_passes(count)]
        result.passes.append(Passes(Batch(dict.fromkeys(seqs, 1), [], []), start, ends))
        result.num_generated_tokens += count * len(seqs)
        _tally(result.iteration_tokens, [(len(seqs), count)])
        _tally(result.token_gaps, [(ends[0] - seq.last_token_time, 1) for seq in seqs])
        _tally(result.token_gaps, [(gap, n * len(seqs)) for gap, n in Counter(map(sub, ends[1:], ends)).items()])
        self._clock = ends[-1]
        for seq in seqs:
            if seq.second_token_time is None:
                seq.second_token_time = ends[0]
            seq.num_tokens += count
            seq.last_token_time = seq.due_time = self._clock
            result.outputs[seq] = None
            if seq.num_tokens == seq.final_length:
                self._finish(seq, seq.planned_finish_reason, result)
        self._stalled = False
        return count * len(seqs)


def _tally(counts: dict[int, int], occurrences: Iterable[tuple[int, int]]) -> None:
    for value, times in occurrences:
        counts[value] = counts.get(value, 0) + times
