"""Finds settings that were given, but that other settings leave without effect."""

from collections.abc import Collection

from app.settings.sections import Settings


def idle_settings(settings: Settings, given: Collection[str]) -> list[str]:
    config, caching = settings.events.kv_events_config, settings.cache.enable_prefix_caching
    publishes = config.enable_kv_cache_events if config else caching and bool(settings.events.zmq_endpoint)
    takes_effect = {
        "enable_prefix_caching": settings.cache.enable_kvcache is None,
        "preemption_mode": settings.scheduler.scheduling_policy == "fcfs",
        "zmq_endpoint": not settings.events.zmq_endpoint or (caching and not config),
        "kv_events_config": publishes,
        "kv_events_replay_endpoint": publishes,
        "global_cache_hit_threshold": caching,
        "kv_cache_size": not settings.cache.num_gpu_blocks_override and (caching or settings.model.defaults == "vllm"),
        "data_parallel_size": settings.server.data_parallel_rank < 0,
        "tokenizer": not settings.tokenizer.force_dummy_tokenizer,
        "render_url": not (settings.tokenizer.force_dummy_tokenizer or settings.tokenizer.tokenizer),
        "image_emission_rate": settings.media.omni,
        "time_to_generate_image": settings.media.omni,
        "enable_sleep_mode": settings.sleep.server_dev_mode or not settings.sleep.enable_sleep_mode,
        "log_file": not settings.logging.logtostderr,
        "log_dir": not (settings.logging.logtostderr or settings.logging.log_file),
    }
    return [name for name, met in takes_effect.items() if name in given and not met] + settings.latency.unused()
