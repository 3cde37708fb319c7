"""What every scheduling policy keeps track of. The policies themselves are in `engine.policies`."""

from abc import ABC, abstractmethod
from dataclasses import replace

from engine.load import Lengths, PassLoad, Work
from engine.results import Batch
from engine.sequence import Sequence
from engine.settings import SchedulerSettings
from engine.waiting import WaitingQueue
from kvcache.events import KVEvent
from kvcache.manager import KVCacheManager


class Scheduler(ABC):
    has_host_tier = False

    def __init__(self, settings: SchedulerSettings, cache: KVCacheManager, token_budget: int, longest: int) -> None:
        """`longest` is the greatest length that the policy could schedule if memory were no object."""
        self.settings = settings
        self.cache = cache
        self.token_budget = token_budget
        # The last token is never computed, and needs no room.
        self.max_sequence_length = min(longest, cache.num_blocks * cache.block_size + 1)
        self.num_draft_tokens = len(settings.accept_rates)

        self.waiting = WaitingQueue(by_priority=settings.scheduling_policy == "priority")
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.ready: dict[Sequence, None] = {}  # the running sequences that are not sitting out a delay
        self.receiving: dict[Sequence, int] = {}  # those that wait for KV, with the length that they will have then
        self.running_loras: dict[str, int] = {}
        self.admitting = True
        self.num_committed_prefill_tokens = 0

    @property
    def num_deferred(self) -> int:
        """Waiting sequences that are passed over because of `max-loras`."""
        if len(self.running_loras) < self.settings.max_loras:
            return 0
        lanes = self.waiting.lane_lengths.items()
        return sum(length for name, length in lanes if name is not None and name not in self.running_loras)

    @abstractmethod
    def schedule(self, now: int) -> Batch: ...

    def after_pass(self, batch: Batch, now: int) -> list[tuple[int, Sequence]]:
        """Return when, and for whose sake, the policy wants to schedule even if nothing else happens."""
        return []

    def activate(self, seq: Sequence) -> None:
        """Its KV has arrived. Only now are those blocks cached, and announced."""
        self.cache.grow(seq.table, self.receiving.pop(seq))
        self.ready[seq] = None

    def remove(self, seq: Sequence) -> None:
        """Let go of a sequence that has finished or was aborted."""
        if seq in self.running:
            self._stop(seq)
            if not seq.holds_kv:
                self.cache.release(seq.table)
        elif seq in self.waiting.sequences:
            self.waiting.remove(seq)

    def preempt(self, seq: Sequence) -> None:
        self._stop(seq)
        self.cache.release(seq.table)
        seq.num_computed_tokens = seq.num_draft_tokens = 0
        seq.decodes_from = seq.num_prompt_tokens
        seq.num_preemptions += 1
        self._requeue(seq)

    def measure(self, batch: Batch) -> PassLoad:
        queued = replace(self.waiting.to_prefill), replace(self.waiting.to_decode)
        load = PassLoad(Lengths(), 0, 0, Lengths(), *queued, Work.of(batch.scheduled))
        for seq, num_tokens in batch.scheduled.items():
            if (start := seq.num_computed_tokens - num_tokens) < seq.decodes_from:
                load.prompts.add(seq.num_prompt_tokens)
                load.num_prefill_tokens += num_tokens
                load.num_prefill_kv_tokens += start
            else:
                load.decodes.add(seq.num_tokens)
        for seq in self.receiving:
            (load.queued_decodes if seq.remote_prefill else load.queued_prompts).add(seq.num_tokens)
        return load

    def count_decode_passes(self, limit: int) -> int:
        """How many of the next passes, up to `limit`, are sure to give each ready sequence one token and no more."""
        ready = self.ready
        if not ready or len(ready) > self.token_budget or self.num_draft_tokens:
            return 0
        for seq in ready:
            if seq.num_prefill_tokens:
                return 0
            if (num_left := seq.num_prompt_tokens + seq.max_tokens - seq.num_tokens) < limit:
                limit = num_left
        # However its blocks are aligned, a sequence takes at most one new block in `block_size` passes.
        limit = min(limit, self.cache.num_free_blocks // len(ready) * self.cache.block_size)
        return 0 if limit > 0 and self._may_admit_while_decoding() else limit

    def schedule_decode_passes(self, count: int) -> list[tuple[int, list[KVEvent]]]:
        """Schedule passes that `count_decode_passes` vouched for; return their events by index of the pass."""
        cache, size = self.cache, self.cache.block_size
        # The cache is touched only for a block's first and last token, and must be in the order of single passes.
        visits = []
        for position, seq in enumerate(self.ready):
            computed = seq.num_computed_tokens
            seq.num_computed_tokens += count
            if seq.num_computed_tokens <= seq.table.covered_tokens:
                continue
            for index in range(-computed % size, count, size):
                visits.append((index, position, seq.table, computed + index + 1))
            if size > 1:
                for index in range((-computed - 1) % size, count, size):
                    visits.append((index, position, seq.table, computed + index + 1))
        visits.sort()
        events: dict[int, list[KVEvent]] = {}
        for index, _, table, num_tokens in visits:
            cache.grow(table, num_tokens)
            if cache.emit_events and (new_events := cache.take_events()):
                events.setdefault(index, []).extend(new_events)
        return list(events.items())

    @abstractmethod
    def _may_admit_while_decoding(self) -> bool: ...

    @abstractmethod
    def _requeue(self, seq: Sequence) -> None: ...

    def _next_in_line(self) -> Sequence | None:
        if not (self.waiting.sequences and self.admitting) or len(self.running) >= self.settings.max_num_seqs:
            return None
        return self.waiting.peek(self.running_loras if len(self.running_loras) >= self.settings.max_loras else None)

    def _find_hit(self, seq: Sequence) -> list[int]:
        """The last token is always computed."""
        return self.cache.find_hit(seq.tokens, seq.num_tokens - 1) if seq.reads_cache else []

    def _count_drafts(self, seq: Sequence) -> int:
        """There are none before the first token, and none beyond the last."""
        if seq.num_prefill_tokens:
            return 0
        return min(self.num_draft_tokens, seq.num_prompt_tokens + seq.max_tokens - seq.num_tokens - 1)

    def _start(self, seq: Sequence, hit: list[int], batch: Batch, now: int, num_fetched_tokens: int = 0) -> None:
        """Admit a sequence that has its hit, and perhaps more from elsewhere, and must compute the rest."""
        self.waiting.remove(seq)
        self.running[seq] = self.ready[seq] = None
        if seq.lora_name is not None:
            self.running_loras[seq.lora_name] = self.running_loras.get(seq.lora_name, 0) + 1
        num_hit_tokens = len(hit) * self.cache.block_size
        num_known_tokens = num_hit_tokens + num_fetched_tokens
        self.cache.start(seq.table, hit)
        seq.num_computed_tokens = min(num_known_tokens, seq.num_tokens - 1)
        seq.num_prefill_tokens = seq.num_tokens - seq.num_computed_tokens
        if num_known_tokens == seq.num_tokens:
            seq.decodes_from = min(seq.decodes_from, seq.num_computed_tokens)
        else:
            self.num_committed_prefill_tokens += seq.num_prefill_tokens
        num_reused_tokens = num_hit_tokens if seq.awaits_handoff else num_known_tokens
        seq.num_reused_tokens = max(seq.num_reused_tokens, min(num_reused_tokens, seq.num_prompt_tokens))
        if seq.scheduled_time is None:
            seq.scheduled_time = now
            seq.num_cached_tokens, seq.num_external_tokens = num_known_tokens, num_fetched_tokens
            batch.admitted.append(seq)

    def _receive(self, seq: Sequence, num_tokens: int, batch: Batch, end_time: int | None = None) -> None:
        """Have a sequence that was just admitted wait, with blocks for `num_tokens`, until it is activated."""
        self.cache.grow(seq.table, 0, num_tokens)
        del self.ready[seq]
        self.receiving[seq] = seq.num_tokens if seq.awaits_handoff else seq.num_computed_tokens
        batch.receiving[seq] = end_time

    def _reserve_for_handoff(self, seq: Sequence, hit: list[int], batch: Batch, now: int) -> None:
        self._start(seq, hit, batch, now, seq.num_tokens - len(hit) * self.cache.block_size)
        self._receive(seq, seq.num_tokens, batch)

    def _stop(self, seq: Sequence) -> None:
        del self.running[seq]
        self.ready.pop(seq, None)
        self.receiving.pop(seq, None)
        if seq.lora_name is not None:
            self.running_loras[seq.lora_name] -= 1
            if not self.running_loras[seq.lora_name]:
                del self.running_loras[seq.lora_name]
