"""Puts an engine together from settings."""

from dataclasses import dataclass
from random import Random

from engine.core import Engine
from engine.latency import LatencyModel, LinearLatency, PolynomialLatency, RequestLatency
from engine.scheduler import Scheduler
from engine.settings import LatencySettings, SchedulerSettings
from kvcache.hashing import BlockHasher, create_hasher
from kvcache.manager import KVCacheManager
from kvcache.settings import CacheSettings


@dataclass(frozen=True)
class EngineSpec:
    model: str
    max_model_len: int
    num_blocks: int  # usable ones
    scheduler: SchedulerSettings
    cache: CacheSettings
    latency: LatencySettings

    def create_engine(self, rng: Random, *, emit_events: bool) -> Engine:
        cache = KVCacheManager(
            self.num_blocks,
            self.cache.block_size,
            enable_caching=self.cache.enable_prefix_caching,
            emit_events=emit_events,
        )
        return Engine(
            Scheduler(self.scheduler, cache, self.max_model_len), self.create_latency_model(self.latency, rng)
        )

    def create_latency_model(self, settings: LatencySettings, rng: Random) -> LatencyModel:
        if settings.calculator == "linear":
            return LinearLatency(settings, rng)
        if settings.calculator == "polynomial":
            return PolynomialLatency(settings, self.num_blocks * self.cache.block_size, rng)
        return RequestLatency(settings, self.scheduler.max_num_seqs, rng)

    def create_hasher(self) -> BlockHasher:
        return create_hasher(self.cache, self.model)
