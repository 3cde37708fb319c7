"""What an engine tells the frontend of itself."""

from typing import Any

from app.engine_core.requests import CoreConfig
from app.reporting import VLLM_VERSION, cache_config
from app.settings.dialects import reported_num_blocks
from app.settings.sections import Settings
from engine.core import Engine
from engine.factory import EngineSpec
from engine.results import StepResult
from kvcache.settings import KVEventsConfig


def ready_response(
    settings: Settings, spec: EngineSpec, engine: Engine, config: CoreConfig, events: KVEventsConfig | None
) -> dict[str, Any]:
    num_blocks = reported_num_blocks(settings, spec.max_model_len)
    return {
        "max_model_len": spec.max_model_len,
        "num_gpu_blocks": num_blocks,
        "block_size": spec.cache.block_size,
        "kv_cache_size_tokens": num_blocks * spec.cache.block_size,
        "cache_config_info": cache_config(settings, spec.max_model_len),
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
    looked_up = [seq for passes in result.passes for seq in passes.batch.admitted if caching and seq.reads_cache]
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
        "prefix_cache_stats": {
            "reset": was_reset,
            "requests": len(looked_up),
            "queries": sum([seq.num_prompt_tokens for seq in looked_up]),
            "hits": hits,
            "hits_by_source": {"device": hits} if hits else {},
            "preempted_requests": 0,
            "preempted_queries": 0,
            "preempted_hits": 0,
        },
    }
