"""TensorRT-LLM's guaranteed-no-evict: vLLM's loop, but a sequence is admitted only if its longest reply will fit."""

from engine.policies.vllm import VllmScheduler
from engine.sequence import Sequence
from engine.settings import SchedulerSettings
from kvcache.manager import KVCacheManager


class TrtllmScheduler(VllmScheduler):
    _drafts_after_prefill = False

    def __init__(self, settings: SchedulerSettings, cache: KVCacheManager, max_model_len: int) -> None:
        super().__init__(settings, cache, min(max_model_len, cache.num_blocks * cache.block_size))

    def _find_hit(self, seq: Sequence) -> list[int]:
        """A hit may be the whole prompt. The destination of a hand-off gets none."""
        return self.cache.find_hit(seq.tokens, seq.num_tokens) if seq.reads_cache and not seq.awaits_handoff else []

    def _has_room(self, seq: Sequence, hit: list[int]) -> bool:
        size = self.cache.block_size
        promised = sum([-(-_longest(other) // size) - other.table.num_blocks for other in self.running])
        return self.cache.has_room(hit, _longest(seq), promised)


def _longest(seq: Sequence) -> int:
    return seq.num_prompt_tokens + seq.max_tokens
