"""vLLM's scheduler over a host tier: prompts are copied down as they are computed, and loaded back on a hit."""

from engine.policies.vllm import VllmScheduler
from engine.results import Batch
from engine.sequence import Sequence
from engine.settings import SchedulerSettings
from engine.waiting import Place
from kvcache.host import TieredCache


class OffloadingScheduler(VllmScheduler):
    cache: TieredCache
    has_host_tier = True

    def __init__(self, settings: SchedulerSettings, cache: TieredCache, max_model_len: int) -> None:
        super().__init__(settings, cache, max_model_len)
        self._loads: dict[Sequence, list[int]] = {}
        self._deferred: list[Place] = []  # out of the queue for the length of one call to `schedule`

    def schedule(self, now: int) -> Batch:
        self.cache.end_stores(now)
        batch = super().schedule(now)
        while self._deferred:
            self.waiting.insert(self._deferred.pop())
        batch.stall = max(0, self.cache.busy_until - now)
        return batch

    def after_pass(self, batch: Batch, now: int) -> list[tuple[int, Sequence]]:
        cache, stores = self.cache, []
        for seq in batch.scheduled:
            if seq.num_prefill_tokens and cache.enable_caching:
                num_blocks = min(seq.num_computed_tokens, seq.num_prompt_tokens) // cache.block_size
                if (end := cache.start_store(seq.tokens, num_blocks, now)) is not None:
                    stores.append((end, seq))
        return stores

    def activate(self, seq: Sequence) -> None:
        super().activate(seq)
        self.cache.end_load(self._loads.pop(seq, []))

    def count_decode_passes(self, limit: int) -> int:
        return 0 if self.cache.is_storing else super().count_decode_passes(limit)

    def _fetch(self, seq: Sequence, hit: list[int], batch: Batch, now: int) -> bool:
        if seq.awaits_handoff or not seq.reads_cache:
            return super()._fetch(seq, hit, batch, now)
        size, num_hit_blocks = self.cache.block_size, len(hit)
        keys = self.cache.find_on_host(seq.tokens, num_hit_blocks, seq.num_tokens // size)
        # A prompt that the host has whole is loaded whole, but its last block is computed all the same.
        num_useful = min(len(keys), (seq.num_tokens - 1) // size - num_hit_blocks)
        if not num_useful:
            return False
        if self.cache.is_loading(keys):
            self._deferred.append(self.waiting.remove(seq))
            return True
        self._loads[seq] = keys
        self._start(seq, hit, batch, now, num_useful * size)
        self._receive(seq, (num_hit_blocks + len(keys)) * size, batch, self.cache.start_load(keys, now))
        return True

    def _stop(self, seq: Sequence) -> None:
        super()._stop(seq)
        if seq in self._loads:
            self.cache.end_load(self._loads.pop(seq))
