"""What an engine tells the frontend of itself."""

from typing import Any

from app.engine_core.requests import CoreConfig
from app.reporting import VLLM_VERSION, cache_config
from app.settings.sections import Settings
from engine.core import Engine
from engine.factory import EngineSpec
from engine.results import StepResult
from engine.sequence import Sequence
from engine.speculation import DraftStats
from kvcache.settings import KVEventsConfig


def ready_response(
    settings: Settings, spec: EngineSpec, engine: Engine, config: CoreConfig, events: KVEventsConfig | None
) -> dict[str, Any]:
    num_blocks = spec.num_stated_blocks
    return {
        "max_model_len": spec.max_model_len,
        "num_gpu_blocks": num_blocks,
        "block_size": spec.cache.block_size,
        "kv_cache_size_tokens": num_blocks * spec.cache.block_size,
        "cache_config_info": cache_config(spec),
        "kv_events_config": events and events.model_dump() | {"publisher": "zmq"},
        "dp_stats_address": None,
        "dtype": "bfloat16",
        "vllm_version": VLLM_VERSION,
        "instance_id": config.engine_id,
        "world_size": 1,
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "data_parallel_size": settings.engine_core.engine_count,
        "data_parallel_rank": config.index,
        "max_num_seqs": spec.scheduler.max_num_seqs,
        "max_num_batched_tokens": engine.scheduler.token_budget,
        "supports_lora": True,
        "max_loras": spec.scheduler.max_loras,
        "enable_sleep_mode": True,
    }


def scheduler_stats(engine: Engine, result: StepResult, *, was_reset: bool = False) -> dict[str, Any]:
    """The cache's counts are those of this step."""
    scheduler, caching = engine.scheduler, engine.cache.enable_caching
    looked_up = [seq for seq in result.admitted if caching and seq.reads_cache]
    num_running, num_deferred = len(scheduler.running), scheduler.num_deferred
    hits = sum([seq.num_cached_tokens - seq.num_external_tokens for seq in looked_up])
    return {
        "num_running_reqs": num_running,
        "num_waiting_reqs": engine.num_unfinished - num_running - num_deferred,
        "num_skipped_waiting_reqs": num_deferred,
        "step_counter": 0,
        "current_wave": 0,
        "kv_cache_usage": float(engine.cache.usage),
        "kv_cache_eviction_events": [],
        "prefix_cache_stats": _cache_stats([seq.num_prompt_tokens for seq in looked_up], {"device": hits}, was_reset),
        "connector_prefix_cache_stats": _connector_stats(result.admitted, scheduler.has_host_tier),
        "spec_decoding_stats": _spec_decoding_stats(result.drafts) if result.drafts else None,
    }


def _cache_stats(queries: list[int], hits: dict[str, int], was_reset: bool = False) -> dict[str, Any]:
    return {
        "reset": was_reset,
        "requests": len(queries),
        "queries": sum(queries),
        "hits": sum(hits.values()),
        "hits_by_source": {source: count for source, count in hits.items() if count},
        "preempted_requests": 0,
        "preempted_queries": 0,
        "preempted_hits": 0,
    }


def _connector_stats(admitted: list[Sequence], has_host_tier: bool) -> dict[str, Any] | None:
    queries, hits = [], {"p2p": 0, "host": 0}
    for seq in admitted:
        if seq.num_external_tokens or has_host_tier:
            queries.append(seq.num_prompt_tokens - seq.num_cached_tokens + seq.num_external_tokens)
            hits["p2p" if seq.remote_prefill else "host"] += seq.num_external_tokens
    return _cache_stats(queries, hits) if queries else None


def _spec_decoding_stats(drafts: DraftStats) -> dict[str, Any]:
    """Every drafted token is verified."""
    stats: dict[str, Any] = {"num_spec_tokens": len(drafts.drafted), "num_drafts": drafts.num_drafts}
    for kind, counts in (("draft", drafts.drafted), ("verified", drafts.drafted), ("accepted", drafts.accepted)):
        stats |= {f"num_{kind}_tokens": sum(counts), f"num_{kind}_tokens_per_pos": counts}
    return stats
