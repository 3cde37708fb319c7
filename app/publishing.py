"""What an engine publishes, and where."""

from app.forward_passes import ForwardPassPublisher
from app.generation.transfer import pod_ip
from app.settings.sections import Settings
from engine.core import Engine
from engine.results import StepResult
from kvcache.publisher import EventPublisher
from kvcache.settings import KVEventsConfig
from kvcache.wire import WireFormat


def _events_config(settings: Settings, port: int, rank: int) -> KVEventsConfig | None:
    """From vLLM's JSON flag, or from llm-d-inference-sim's separate ones."""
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


class Publishers:
    """The ZMQ streams of one engine."""

    def __init__(self, settings: Settings, engine: Engine, engine_id: str, port: int, rank: int) -> None:
        events = settings.events
        self.events_config = config = _events_config(settings, port, rank)
        self._events: EventPublisher | None = None
        self._passes: ForwardPassPublisher | None = None
        if config:
            wire_format = WireFormat(events.use_vllm_map_event_format, events.lora_in_extra_keys)
            self._events = EventPublisher(config, wire_format, rank=rank, batch_size=events.event_batch_size)
            engine.cache.emit_events = True
        if endpoint := events.forward_pass_metrics_endpoint:
            self._passes = ForwardPassPublisher(_of_rank(endpoint, rank) if rank else endpoint, engine, engine_id, rank)

    def publish(self, result: StepResult) -> None:
        if result.kv_events and self._events:
            self._events.publish([event for _, events in result.kv_events for event in events])
        if self._passes and result.passes:
            self._passes.publish(result.passes)

    def close(self) -> None:
        for publisher in (self._events, self._passes):
            if publisher:
                publisher.close()
