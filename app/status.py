"""The line that a busy server logs now and then."""

import asyncio
import logging
import time
from typing import NamedTuple, NoReturn

from app.simulator import Simulator
from engine.duration import SECOND

logger = logging.getLogger(__name__)


class _Totals(NamedTuple):
    seconds: float
    prompt_tokens: float
    generated_tokens: float
    queries: float
    hits: float
    lag_seconds: float
    rounds: float


async def log_status(simulator: Simulator) -> NoReturn:
    """In vLLM's words, so that what parses its log parses this one. As there, an idle engine says nothing."""
    before, engine = _totals(simulator), simulator.engine
    while True:
        await asyncio.sleep(simulator.settings.logging.log_stats_interval / SECOND)
        now = _totals(simulator)
        since, before = _Totals(*(new - old for new, old in zip(now, before, strict=True))), now
        if since.generated_tokens or engine.num_unfinished:
            logger.info(
                "Engine %03d: Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
                "Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: %.1f%%, "
                "Lag: %.1f ms",
                simulator.rank,
                since.prompt_tokens / since.seconds,
                since.generated_tokens / since.seconds,
                len(engine.scheduler.running),
                engine.num_unfinished - len(engine.scheduler.running),
                100 * engine.cache.usage,
                100 * since.hits / (since.queries or 1),
                1000 * since.lag_seconds / (since.rounds or 1),
            )


def _totals(simulator: Simulator) -> _Totals:
    families = simulator.metrics
    return _Totals(
        time.monotonic(),
        families.prompt_tokens_by_source["local_compute"].value,
        families.generation_tokens.value,
        families.prefix_cache_queries.value,
        families.prefix_cache_hits.value,
        families.lag.sum,
        sum(families.lag.counts),
    )
