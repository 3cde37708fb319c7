"""vLLM's scheduler.

There is no prefill phase and no decode phase. Each sequence has `num_tokens` and `num_computed_tokens`, and a pass
spends one token budget on closing those gaps: first for the running sequences, in order, then for waiting ones.
"""

from operator import attrgetter

from engine.results import Batch
from engine.sequence import Sequence
from engine.settings import SchedulerSettings
from engine.waiting import WaitingQueue
from kvcache.events import KVEvent
from kvcache.manager import KVCacheManager

_DEFAULT_TOKEN_BUDGET = 8192


class Scheduler:
    def __init__(self, settings: SchedulerSettings, cache: KVCacheManager, max_model_len: int) -> None:
        self.settings = settings
        self.cache = cache
        chunked = settings.enable_chunked_prefill
        self.token_budget = settings.max_num_batched_tokens or max(
            _DEFAULT_TOKEN_BUDGET, 0 if chunked else max_model_len
        )
        # A longer sequence could never be scheduled. Its last token is never computed, and needs no room.
        longest_computed = min(
            cache.pool.num_blocks * cache.block_size, max_model_len if chunked else self.token_budget
        )
        self.max_sequence_length = min(max_model_len, longest_computed + 1)

        self.waiting = WaitingQueue(by_priority=settings.scheduling_policy == "priority")
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.ready: dict[Sequence, None] = {}  # the running sequences that are not sitting out a delay
        self.running_loras: dict[str, int] = {}
        self.admitting = True

    @property
    def num_deferred(self) -> int:
        """Waiting sequences that are passed over because of `max-loras`."""
        if len(self.running_loras) < self.settings.max_loras:
            return 0
        lanes = self.waiting.lane_lengths.items()
        return sum(length for name, length in lanes if name is not None and name not in self.running_loras)

    def schedule(self, now: int) -> Batch:
        batch = Batch({}, [], [])
        share = self.token_budget
        threshold = self.settings.long_prefill_token_threshold
        if threshold and self.settings.enable_chunked_prefill and len(self.running) + len(self.waiting.sequences) > 1:
            share = threshold
        budget = self._schedule_running(batch, share)
        if self.waiting.sequences and not batch.preempted:
            self._admit(batch, share, budget, now)
        return batch

    def remove(self, seq: Sequence) -> None:
        """Let go of a sequence that has finished or was aborted."""
        if seq in self.running:
            self._release(seq)
        elif seq in self.waiting.sequences:
            self.waiting.remove(seq)

    def preempt(self, seq: Sequence) -> None:
        self._release(seq)
        seq.num_computed_tokens = 0
        seq.num_preemptions += 1
        self.waiting.requeue(seq)

    def count_decode_passes(self, limit: int) -> int:
        """How many of the next passes, up to `limit`, are sure to give each ready sequence one token and no more."""
        ready = self.ready
        if not ready or len(ready) > self.token_budget:
            return 0
        for seq in ready:
            if seq.num_prefill_tokens:
                return 0
            limit = min(limit, seq.num_prompt_tokens + seq.max_tokens - seq.num_tokens)
        # However its blocks are aligned, a sequence takes at most one new block in `block_size` passes.
        limit = min(limit, self.cache.pool.num_free_blocks // len(ready) * self.cache.block_size)
        return 0 if limit > 0 and self._may_admit_while_decoding() else limit

    def schedule_decode_passes(self, count: int) -> list[tuple[int, list[KVEvent]]]:
        """Schedule passes that `count_decode_passes` vouched for; return their events by index of the pass."""
        cache, size = self.cache, self.cache.block_size
        # The pool is touched only for a block's first and last token, and must be in the order of single passes.
        visits = []
        for position, seq in enumerate(self.ready):
            computed = seq.num_computed_tokens
            seq.num_computed_tokens += count
            for index in range(-computed % size, count, size):
                visits.append((index, position, seq.table, computed + index + 1))
            if size > 1:
                for index in range((-computed - 1) % size, count, size):
                    visits.append((index, position, seq.table, computed + index + 1))
        visits.sort()
        events: dict[int, list[KVEvent]] = {}
        for index, _, table, num_tokens in visits:
            cache.grow(table, num_tokens)
            if new_events := cache.take_events():
                events.setdefault(index, []).extend(new_events)
        return list(events.items())

    def _schedule_running(self, batch: Batch, share: int) -> int:
        """Return what is left of the budget."""
        scheduled, budget, ready = batch.scheduled, self.token_budget, self.ready
        for seq in list(ready):
            if not budget:
                break
            if batch.preempted and seq not in ready:
                continue
            count = seq.num_tokens - seq.num_computed_tokens
            if count > 1:
                count = min(count, share, budget)
            end = seq.num_computed_tokens + count
            if end > seq.table.covered_tokens:
                while seq in ready and not self.cache.grow(seq.table, end):
                    victim = self._choose_victim()
                    budget += scheduled.pop(victim, 0)
                    self.preempt(victim)
                    batch.preempted.append(victim)
                if seq not in ready:
                    continue
            scheduled[seq] = count
            seq.num_computed_tokens = end
            budget -= count
        return budget

    def _choose_victim(self) -> Sequence:
        if self.settings.scheduling_policy == "priority":
            return max(self.running, key=attrgetter("priority", "order"))
        return next(iter(self.running) if self.settings.preemption_mode == "fifo" else reversed(self.running))

    def _admit(self, batch: Batch, share: int, budget: int, now: int) -> None:
        cache = self.cache
        while budget and (seq := self._next_in_line()):
            hit = cache.find_hit(seq.tokens, seq.num_tokens) if seq.reads_cache else []
            num_hit_tokens = len(hit) * cache.block_size
            # Of a prompt whose KV arrives from elsewhere, only the last token is computed here.
            fetched = seq.remote_prefill and seq.scheduled_time is None
            num_known_tokens = seq.num_tokens - 1 if fetched else num_hit_tokens
            count = min(seq.num_tokens - num_known_tokens, share)
            if count > budget and not self.settings.enable_chunked_prefill:
                break
            if not cache.has_room(hit, seq.num_tokens):
                break
            count = min(count, budget)
            budget -= count
            batch.scheduled[seq] = count

            self.waiting.remove(seq)
            self.running[seq] = self.ready[seq] = None
            if seq.lora_name is not None:
                self.running_loras[seq.lora_name] = self.running_loras.get(seq.lora_name, 0) + 1
            seq.num_computed_tokens = num_known_tokens + count
            seq.num_prefill_tokens = seq.num_tokens - num_known_tokens
            cache.start(seq.table, hit)
            cache.grow(seq.table, seq.num_computed_tokens)
            seq.num_reused_tokens = max(seq.num_reused_tokens, min(num_hit_tokens, seq.num_prompt_tokens))
            if seq.scheduled_time is None:
                seq.scheduled_time = now
                seq.num_cached_tokens = seq.num_tokens if fetched else num_hit_tokens
                seq.num_external_tokens = seq.num_cached_tokens - num_hit_tokens
                batch.admitted.append(seq)

    def _next_in_line(self) -> Sequence | None:
        if not (self.waiting.sequences and self.admitting) or len(self.running) >= self.settings.max_num_seqs:
            return None
        return self.waiting.peek(self.running_loras if len(self.running_loras) >= self.settings.max_loras else None)

    def _may_admit_while_decoding(self) -> bool:
        """Decoding only uses up blocks, so who does not fit now never will, unless it gains hits from the decoding."""
        head = self._next_in_line()
        if head is None:
            return False
        cache = self.cache
        if cache.has_room(cache.find_hit(head.tokens, head.num_tokens) if head.reads_cache else [], head.num_tokens):
            return True
        if not cache.enable_caching:
            return False
        num_blocks = head.num_tokens // cache.block_size
        keys = head.tokens.keys(num_blocks)
        for seq in self.ready:
            cached = seq.table.num_cached_blocks
            if cached < num_blocks and (not cached or seq.tokens.keys(cached)[cached - 1] == keys[cached - 1]):
                return True
        return False

    def _release(self, seq: Sequence) -> None:
        del self.running[seq]
        self.ready.pop(seq, None)
        self.cache.release(seq.table)
        if seq.lora_name is not None:
            self.running_loras[seq.lora_name] -= 1
            if not self.running_loras[seq.lora_name]:
                del self.running_loras[seq.lora_name]
