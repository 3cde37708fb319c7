"""The app's own settings, and all the sections together."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, SecretStr, field_validator, model_validator

from engine.duration import SECOND, Duration
from engine.settings import LatencySettings, SchedulerSettings
from kvcache.settings import CacheSettings, EventSettings
from replay.settings import ReplaySettings
from tokenization.settings import TokenizerSettings

Dialect = Literal["vllm", "llm-d"]


class LoraModule(BaseModel, frozen=True):
    name: str = Field(min_length=1)
    path: str = ""
    base_model_name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_either_spelling(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("{"):
            return json.loads(value)
        name, separator, path = value.partition("=")
        if not separator:
            raise ValueError('expected NAME=PATH or {"name": "NAME", "path": "PATH"}')
        return {"name": name, "path": path}


class ModelSettings(BaseModel, frozen=True, title="Model"):
    model: str = Field(default="", description="Hub name, folder or any made-up name.")
    served_model_name: list[str] = Field(default=[], description="Names that requests may use. By default the model's.")
    max_model_len: int | None = Field(
        default=None, ge=1, le=2**31, description="Context length. By default the model's, else 131,072."
    )
    lora_modules: list[LoraModule] = Field(default=[], description="Adapters, each NAME=PATH or a JSON object.")
    seed: int | None = Field(default=0, description="Seed of the replies and the delays. Unset, every run differs.")
    defaults: Dialect = Field(
        default="vllm", description="Whose defaults apply. Unless given, it follows from the form of the command."
    )

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _accept_auto(cls, value: Any) -> Any:
        return None if value in (-1, "-1", "auto") else value


class ServerSettings(BaseModel, frozen=True, title="Server"):
    host: str = Field(default="", description="Address to listen on. By default all of them.")
    port: int = Field(default=8000, ge=0, le=65535, description="Port to listen on. 0 picks a free one.")
    api_key: list[SecretStr] = Field(default=[], description="Bearer tokens for /v1, /v2, /inference and /admin.")
    max_request_body_size_mb: int = Field(default=64, ge=1, le=2048, description="Largest request body, in MiB.")
    require_json_content_type: bool = Field(default=True, description="Refuse a body that is not labelled as JSON.")
    allowed_origins: list[str] = Field(default=["*"], description="Origins that browsers may call from.")
    http_keep_alive_timeout: Duration = Field(default=5 * SECOND, description="How long an idle connection stays open.")
    shutdown_timeout: float = Field(
        default=20, ge=0, le=86_400, description="Seconds that running requests get to finish after SIGTERM."
    )


class ApiSettings(BaseModel, frozen=True, title="Requests and replies"):
    mode: Literal["random", "echo"] = Field(default="random", description="Reply with sentences, or with the prompt.")
    default_completion_tokens: int = Field(
        default=16, ge=0, description="max_tokens of a completion that sets none. 0 means the rest of the context."
    )
    max_waiting_queue_length: int | None = Field(default=None, ge=0, description="Most waiting requests; then 429.")
    max_num_queued_reqs: int | None = Field(default=None, ge=0, description="Most unfinished requests; then 503.")
    max_n_sequences: int = Field(default=16_384, ge=1, description="Most replies to one request: n times its prompts.")
    max_completion_prompts: int = Field(default=1024, ge=1, description="Most prompts in one request.")
    max_logprobs: int = Field(default=20, ge=-1, description="Most alternatives per token. -1 sets no limit.")
    stream_interval: int = Field(default=1, ge=1, description="Tokens per streamed chunk, after the first.")
    response_role: str = Field(default="assistant", description="Role of a chat reply.")
    enable_prompt_tokens_details: bool = Field(default=True, description="Report cached_tokens in the usage.")
    enable_force_include_usage: bool = Field(default=False, description="Put the usage in every streamed chunk.")
    return_tokens_as_token_ids: bool = Field(default=False, description="Spell tokens in logprobs as token_id:N.")
    list_adapter_context: bool = Field(default=False, description="Give adapters a max_model_len in /v1/models.")
    exclude_tools_when_tool_choice_none: bool = Field(
        default=False, description="Leave tools out of the prompt when none may be called."
    )


@dataclass(frozen=True)
class Settings:
    model: ModelSettings
    server: ServerSettings
    api: ApiSettings
    tokenizer: TokenizerSettings
    scheduler: SchedulerSettings
    cache: CacheSettings
    events: EventSettings
    latency: LatencySettings
    replay: ReplaySettings


ENVIRONMENT = {
    "SIM_MODEL": "model",
    "PYTHONHASHSEED": "hash_seed",
    "VLLM_API_KEY": "api_key",
    "VLLM_MAX_N_SEQUENCES": "max_n_sequences",
    "VLLM_MAX_COMPLETION_PROMPTS": "max_completion_prompts",
}
