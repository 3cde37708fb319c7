"""Decides where KV events go, from vLLM's JSON flag or from llm-d-inference-sim's separate ones."""

from app.generation.transfer import pod_ip
from app.settings.sections import Settings
from kvcache.publisher import EventPublisher
from kvcache.settings import KVEventsConfig
from kvcache.wire import WireFormat


def events_config(settings: Settings, port: int, rank: int) -> KVEventsConfig | None:
    events = settings.events
    config = events.kv_events_config
    if config is None:
        topic = f"kv@{pod_ip()}:{port}@{settings.model.model}"
        enabled = bool(events.zmq_endpoint) and settings.cache.enable_prefix_caching
        config = KVEventsConfig(enable_kv_cache_events=enabled, endpoint=events.zmq_endpoint or "", topic=topic)
    if not config.enable_kv_cache_events or config.publisher == "null":
        return None
    replay = {"replay_endpoint": events.kv_events_replay_endpoint, "buffer_steps": events.kv_events_replay_queue_size}
    config = config.model_copy(update={key: value for key, value in replay.items() if value})
    endpoints = {"endpoint": config.endpoint, "replay_endpoint": config.replay_endpoint}
    return config.model_copy(update={key: _of_rank(value, rank) for key, value in endpoints.items() if value and rank})


def _of_rank(endpoint: str, rank: int) -> str:
    address, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal():
        return f"{address}:{int(port) and int(port) + rank}"
    return f"{endpoint}_dp{rank}"


def create_publisher(settings: Settings, config: KVEventsConfig, rank: int) -> EventPublisher:
    events = settings.events
    wire_format = WireFormat(events.use_vllm_map_event_format, events.lora_in_extra_keys)
    return EventPublisher(config, wire_format, rank=rank, batch_size=events.event_batch_size)
