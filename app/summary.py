"""The lines that a server logs once it is up."""

import logging
import socket
from collections.abc import Sequence

from app.simulator import Simulator
from engine.settings import LatencySettings
from kvcache.manager import UNLIMITED_BLOCKS
from kvcache.publisher import is_bind_endpoint

logger = logging.getLogger(__name__)


def log_summary(ranks: Sequence[tuple[Simulator, socket.socket]], *, secure: bool) -> None:
    simulator, listener = ranks[0]
    settings, spec = simulator.settings, simulator.spec
    logger.info("Model:     %s, context %d, %s defaults", spec.model, spec.max_model_len, settings.model.defaults)
    logger.info("Tokenizer: %s", simulator.tokenizer.name)
    logger.info("Cache:     %s", _describe_cache(simulator))
    logger.info("Timing:    %s", _describe_timing(settings.latency))
    for rank, _ in ranks:
        logger.info("KV events: %s", _describe_events(rank))
    longest = simulator.engine.scheduler.max_sequence_length
    if longest < spec.max_model_len:
        limit = "KV cache" if longest > spec.num_blocks * spec.cache.block_size else "token budget"
        logger.warning(
            "The %s holds %d tokens, less than one context: a longer prompt is refused, and a reply ends there",
            limit,
            longest - 1,
        )
    host = listener.getsockname()[0]
    host = "localhost" if host in ("::", "0.0.0.0") else f"[{host}]" if ":" in host else host
    urls = " ".join(f"{'https' if secure else 'http'}://{host}:{rank.port}" for rank, _ in ranks)
    logger.info("Listening on %s%s", urls, "" if settings.server.host else " (all interfaces)")


def _describe_cache(simulator: Simulator) -> str:
    cache, num_blocks = simulator.spec.cache, simulator.spec.num_blocks
    size = (
        "no limit on blocks" if num_blocks == UNLIMITED_BLOCKS else f"{num_blocks} blocks of {cache.block_size} tokens"
    )
    return (
        f"{size}, prefix caching {f'on ({cache.prefix_caching_hash_algo})' if cache.enable_prefix_caching else 'off'}"
    )


def _describe_timing(latency: LatencySettings) -> str:
    values = latency.model_dump()
    terms = [f"{name.replace('_', '-')} {values[name]}" for name in latency.in_force()]
    return f"{latency.calculator}: {', '.join(terms)}" if terms else "no delays"


def _describe_events(simulator: Simulator) -> str:
    if (config := simulator.events_config) is None:
        return "off"
    text = f"{'listening on' if is_bind_endpoint(config.endpoint) else 'dialling'} {config.endpoint}"
    return f"{text}, topic {config.topic!r}" + (
        f", replay on {config.replay_endpoint}" if config.replay_endpoint else ""
    )
