"""What the cache tells the outside world."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from kvcache.scope import CacheScope


@dataclass(slots=True)
class BlockStored:
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: array[int]
    block_size: int
    offset: int  # of the first token in its sequence
    scope: CacheScope
    medium: str = "GPU"


@dataclass(slots=True)
class BlockRemoved:
    block_hashes: list[int]
    medium: str = "GPU"


@dataclass(slots=True)
class AllBlocksCleared:
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared
