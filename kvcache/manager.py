"""The cache as one request sees it: look up, start, grow, release."""

import sys
from abc import ABC, abstractmethod

from kvcache.events import AllBlocksCleared, KVEvent
from kvcache.tokens import TokenBlocks

UNLIMITED_BLOCKS = sys.maxsize


class BlockTable:
    """The blocks that one sequence holds."""

    __slots__ = ("blocks", "covered_tokens", "num_blocks", "num_cached_blocks", "tokens")

    def __init__(self, tokens: TokenBlocks) -> None:
        self.tokens = tokens
        self.blocks: list[int] = []  # their ids, in a cache that has ids
        self.num_blocks = 0
        self.num_cached_blocks = 0
        # Growing to this many tokens neither takes a block nor fills one, which spares most tokens a call to `grow`.
        self.covered_tokens = 0


class KVCacheManager(ABC):
    """A hit has one entry for each block, and means something only to the cache that found it."""

    def __init__(self, num_blocks: int, block_size: int, *, enable_caching: bool, emit_events: bool) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.enable_caching = enable_caching
        self.emit_events = emit_events
        self._events: list[KVEvent] = []
        self._clear()

    @property
    @abstractmethod
    def num_free_blocks(self) -> int:
        """Cached blocks that nobody holds count as free."""

    @property
    def usage(self) -> float:
        return 1.0 - self.num_free_blocks / self.num_blocks

    def find_hit(self, tokens: TokenBlocks, num_tokens: int) -> list[int]:
        """The cached blocks among the first `num_tokens` that a sequence could start from."""
        if not self.enable_caching:
            return []
        num_blocks = num_tokens // self.block_size
        return self._find_prefix(tokens.keys(num_blocks), num_blocks)

    def has_room(self, hit: list[int], num_tokens: int, num_promised_blocks: int = 0) -> bool:
        """Whether a whole sequence fits. Hit blocks that nobody holds are free now, but will not be."""
        num_missing = -(-num_tokens // self.block_size) - len(hit)
        num_spare = self.num_free_blocks - num_promised_blocks - num_missing
        return num_spare >= len(hit) or (num_spare >= 0 and num_spare >= self.count_evictable(hit))

    def start(self, table: BlockTable, hit: list[int]) -> None:
        self._hold(table, hit)
        table.num_blocks = table.num_cached_blocks = len(hit)

    def grow(self, table: BlockTable, num_tokens: int, num_lookahead_tokens: int = 0) -> bool:
        """Hold blocks for all these tokens, and cache those that the first `num_tokens` fill.

        Without room, change nothing and say so.
        """
        size = self.block_size
        num_missing = -(-(num_tokens + num_lookahead_tokens) // size) - table.num_blocks
        if num_missing > 0:
            if num_missing > self.num_free_blocks:
                return False
            self._allocate(table, num_missing)
            table.num_blocks += num_missing
        table.covered_tokens = table.num_blocks * size
        if self.enable_caching:
            if table.num_cached_blocks < (end := num_tokens // size):
                self._store(table, table.num_cached_blocks, end)
                table.num_cached_blocks = end
            if table.num_cached_blocks < table.num_blocks:
                table.covered_tokens = (table.num_cached_blocks + 1) * size - 1
        return True

    def release(self, table: BlockTable) -> None:
        if table.num_blocks:
            self._free(table)
            table.num_blocks = table.num_cached_blocks = table.covered_tokens = 0

    def reset(self) -> bool:
        """Forget every cached block. As in vLLM, this is refused while any block is held."""
        if self.num_free_blocks < self.num_blocks:
            return False
        self._clear()
        if self.emit_events:
            self._events.append(AllBlocksCleared())
        return True

    def take_events(self) -> list[KVEvent]:
        events, self._events = self._events, []
        return events

    @abstractmethod
    def count_evictable(self, hit: list[int]) -> int: ...

    @abstractmethod
    def cached_keys(self) -> list[int]:
        """One key per cached block, so a key that two blocks hold appears twice."""

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _find_prefix(self, keys: list[int], limit: int) -> list[int]: ...

    @abstractmethod
    def _hold(self, table: BlockTable, hit: list[int]) -> None: ...

    @abstractmethod
    def _allocate(self, table: BlockTable, count: int) -> None: ...

    @abstractmethod
    def _store(self, table: BlockTable, first_block: int, end_block: int) -> None: ...

    @abstractmethod
    def _free(self, table: BlockTable) -> None: ...
