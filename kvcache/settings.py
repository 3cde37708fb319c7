"""Settings of the prefix cache and of its event stream."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

HashAlgorithm = Literal["sha256", "sha256_cbor", "xxhash", "xxhash_cbor", "xxh64", "fnv64_cbor"]


class CacheSettings(BaseModel, frozen=True, title="KV cache"):
    enable_kvcache: bool | None = Field(
        default=None, description="llm-d-inference-sim's name for enable-prefix-caching. It wins if both are given."
    )
    enable_prefix_caching: bool = Field(default=True, description="Reuse the blocks of earlier requests.")
    block_size: int = Field(default=16, ge=1, le=1 << 20, description="Tokens per block.")
    kv_cache_size: int | None = Field(
        default=None, ge=1, description="Usable blocks. By default the dialect's number, or one full context if more."
    )
    num_gpu_blocks_override: int | None = Field(
        default=None, ge=2, description="Blocks as vLLM counts them: one is reserved. Wins over kv-cache-size."
    )
    prefix_caching_hash_algo: HashAlgorithm = Field(
        default="sha256", description="Block hash: one of vLLM's four, or llm-d's xxh64 or fnv64_cbor."
    )
    hash_seed: str | None = Field(default=None, description="Seed at the root of every hash chain.")

    @model_validator(mode="before")
    @classmethod
    def _prefer_enable_kvcache(cls, values: dict[str, Any]) -> dict[str, Any]:
        switch = values.get("enable_kvcache")
        return values if switch is None else values | {"enable_prefix_caching": switch}


class KVEventsConfig(BaseModel, frozen=True, extra="forbid"):
    """vLLM's `--kv-events-config`."""

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: int = Field(default=10_000, ge=1, le=1 << 29)
    hwm: int = Field(default=100_000, ge=0, le=1 << 30)
    max_queue_size: int = Field(default=100_000, ge=0, le=1 << 30)
    topic: str = ""


class EventSettings(BaseModel, frozen=True, title="KV events"):
    kv_events_config: KVEventsConfig | None = Field(
        default=None, description="vLLM's JSON for the event publisher. Wins over zmq-endpoint."
    )
    zmq_endpoint: str | None = Field(
        default=None,
        description="Where to publish, under the topic kv@IP:PORT@MODEL. Wildcard, ipc and inproc addresses are "
        "bound, others dialled. Empty turns events off.",
    )
    kv_events_replay_endpoint: str | None = Field(default=None, description="Address to bind for replay requests.")
    kv_events_replay_queue_size: int | None = Field(
        default=None, ge=1, le=1 << 29, description="Batches kept for replay. By default 10,000."
    )
    event_batch_size: int | None = Field(
        default=None, ge=1, description="Most events in one message. Events never wait for a batch to fill."
    )
    use_vllm_map_event_format: bool = Field(default=True, description="Encode events as maps instead of arrays.")
    lora_in_extra_keys: bool = Field(
        default=True,
        description="Put the adapter's name in extra_keys, as vLLM does. Older llm-d routers then miss LoRA blocks.",
    )
