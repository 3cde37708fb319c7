"""Decides where KV events go, from vLLM's JSON flag or from llm-d-inference-sim's separate ones."""

import os

from app.settings.sections import Settings
from kvcache.publisher import EventPublisher
from kvcache.settings import KVEventsConfig
from kvcache.wire import WireFormat


def events_config(settings: Settings, port: int) -> KVEventsConfig | None:
    events = settings.events
    config = events.kv_events_config
    if config is None:
        topic = f"kv@{os.environ.get('POD_IP') or '127.0.0.1'}:{port}@{settings.model.model}"
        enabled = bool(events.zmq_endpoint) and settings.cache.enable_prefix_caching
        config = KVEventsConfig(enable_kv_cache_events=enabled, endpoint=events.zmq_endpoint or "", topic=topic)
    if not config.enable_kv_cache_events or config.publisher == "null":
        return None
    replay = {"replay_endpoint": events.kv_events_replay_endpoint, "buffer_steps": events.kv_events_replay_queue_size}
    return config.model_copy(update={key: value for key, value in replay.items() if value})


def create_publisher(settings: Settings, config: KVEventsConfig, rank: int) -> EventPublisher:
    events = settings.events
    wire_format = WireFormat(events.use_vllm_map_event_format, events.lora_in_extra_keys)
    return EventPublisher(config, wire_format, rank=rank, batch_size=events.event_batch_size)
