"""What /metrics shows: the real families, or the fake ones in their place."""

import time
from functools import partial

from app.settings.sections import Settings
from engine.core import Engine
from engine.factory import EngineSpec
from metrics.fake import FakeFamilies
from metrics.families import FINISH_REASONS, Families
from metrics.recorder import Recorder

VLLM_VERSION = "0.35.0"


class Reporting:
    def __init__(self, spec: EngineSpec, engine: Engine, model_name: str, rank: int) -> None:
        self._declare = partial(Families, spec, model_name, rank, cache_config(spec))
        self.families = self._declare(FINISH_REASONS)
        self.recorder = Recorder(self.families, engine, spec.shard)
        self._started_at = time.monotonic_ns()
        self._fake: tuple[object, FakeFamilies] | None = None  # with the settings that they were made from

    def render(self, settings: Settings) -> str:
        if settings.metrics.fake_metrics is None:
            self.recorder.refresh_gauges(time.time())
            return self.families.registry.render()
        if self._fake is None or self._fake[0] is not settings.metrics:
            self._fake = settings.metrics, FakeFamilies(self._declare, settings.metrics, settings.scheduler.max_loras)
        fake = self._fake[1]
        fake.refresh(time.monotonic_ns() - self._started_at, time.time())
        return fake.families.registry.render()


def cache_config(spec: EngineSpec) -> dict[str, str]:
    cache, num_blocks = spec.cache, spec.num_stated_blocks
    config = {
        "block_size": cache.block_size,
        "cache_dtype": spec.kv_cache_dtype,
        "enable_prefix_caching": cache.enable_prefix_caching,
        "kv_cache_size_tokens": num_blocks * cache.block_size,
        "num_cpu_blocks": cache.num_host_blocks or None,
        "num_gpu_blocks": num_blocks,
        "num_gpu_blocks_override": cache.num_gpu_blocks_override,
        "prefix_caching_hash_algo": cache.prefix_caching_hash_algo,
    }
    return {name: str(value) for name, value in config.items()}
