"""The cache as one request sees it: look up, start, grow, release."""

import sys
from itertools import islice

from kvcache.events import AllBlocksCleared, BlockRemoved, KVEvent
from kvcache.pool import BlockPool
from kvcache.tokens import TokenBlocks

UNLIMITED_BLOCKS = sys.maxsize


class BlockTable:
    """The blocks that one sequence holds."""

    __slots__ = ("blocks", "covered_tokens", "num_cached_blocks", "tokens")

    def __init__(self, tokens: TokenBlocks) -> None:
        self.tokens = tokens
        self.blocks: list[int] = []
        self.num_cached_blocks = 0
        # Growing to this many tokens neither takes a block nor fills one, which spares most tokens a call to `grow`.
        self.covered_tokens = 0


class KVCacheManager:
    def __init__(self, num_blocks: int, block_size: int, *, enable_caching: bool, emit_events: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.enable_caching = enable_caching
        self._emit_events = emit_events
        self._events: list[KVEvent] = []

    @property
    def usage(self) -> float:
        """The share of blocks that requests hold. Cached blocks that nobody holds count as free."""
        return 1.0 - self.pool.num_free_blocks / self.pool.num_blocks

    def find_hit(self, tokens: TokenBlocks, num_tokens: int) -> list[int]:
        """The cached blocks that a sequence could start from. Its last token is always computed."""
        if not self.enable_caching:
            return []
        keys = tokens.keys(num_tokens // self.block_size)
        return self.pool.find_prefix(islice(keys, (num_tokens - 1) // self.block_size))

    def has_room(self, hit: list[int], num_tokens: int) -> bool:
        """Whether a whole sequence fits. Hit blocks that nobody holds are free now, but will not be."""
        num_missing = -(-num_tokens // self.block_size) - len(hit)
        num_spare = self.pool.num_free_blocks - num_missing
        return num_spare >= len(hit) or num_spare >= self.pool.count_evictable(hit)

    def start(self, table: BlockTable, hit: list[int]) -> None:
        if hit:
            self.pool.touch(hit)
        table.blocks = hit
        table.num_cached_blocks = len(hit)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Hold blocks for `num_tokens` and cache those that they fill. Without room, change nothing and say so."""
        pool, size, blocks = self.pool, self.block_size, table.blocks
        num_missing = -(-num_tokens // size) - len(blocks)
        if num_missing > 0:
            if num_missing > pool.num_free_blocks:
                return False
            new_blocks, evicted = pool.allocate(num_missing)
            blocks += new_blocks
            if evicted and self._emit_events:
                self._events.append(BlockRemoved(evicted))
        table.covered_tokens = len(blocks) * size
        if self.enable_caching:
            first, end = table.num_cached_blocks, num_tokens // size
            if first < end:
                pool.cache(blocks[first:end], table.tokens.keys(end)[first:end])
                table.num_cached_blocks = end
                if self._emit_events:
                    self._events.append(table.tokens.stored_event(first, end))
            if end < len(blocks):
                table.covered_tokens -= 1
        return True

    def release(self, table: BlockTable) -> None:
        self.pool.release(table.blocks)
        table.blocks = []
        table.num_cached_blocks = table.covered_tokens = 0

    def reset(self) -> bool:
        """Forget every cached block. As in vLLM, this is refused while any block is held."""
        if self.pool.num_free_blocks < self.pool.num_blocks:
            return False
        self.pool = BlockPool(self.pool.num_blocks)
        if self._emit_events:
            self._events.append(AllBlocksCleared())
        return True

    def take_events(self) -> list[KVEvent]:
        events, self._events = self._events, []
        return events
