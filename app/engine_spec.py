"""From the settings and the files that they name to the description of an engine."""

from contextlib import suppress

from app.errors import UsageError
from app.profile import read_profile
from app.settings.dialects import FALLBACK_MAX_MODEL_LEN, pool_size
from app.settings.sections import Settings
from engine.factory import EngineSpec, SpecError
from engine.hardware.shape import ModelShape, ShapeError
from kvcache.manager import UNLIMITED_BLOCKS
from tokenization.base import TokenizerLoadError
from tokenization.model_files import ModelFiles


def load_engine_spec(settings: Settings, files: ModelFiles) -> EngineSpec:
    try:
        return _load(settings, files)
    except (SpecError, TokenizerLoadError) as error:
        raise UsageError(str(error)) from None


def _load(settings: Settings, files: ModelFiles) -> EngineSpec:
    cache, latency = settings.cache, settings.latency
    max_model_len = settings.model.max_model_len or files.max_model_len() or FALLBACK_MAX_MODEL_LEN
    if cache.kv_bytes_per_token is None:
        with suppress(ShapeError):
            num_values = ModelShape.from_config(files.text_config()).kv_values_per_token()
            cache = cache.model_copy(update={"kv_bytes_per_token": 2 * num_values})
    num_blocks = num_stated_blocks = pool_size(settings, max_model_len)
    if cache.num_gpu_blocks_override:
        num_blocks -= 1
    elif settings.model.defaults == "llm-d" and not cache.enable_prefix_caching:
        num_blocks = UNLIMITED_BLOCKS
    profile = read_profile(latency.latency_profile) if latency.latency_profile else None
    return EngineSpec(
        settings.model.model,
        max_model_len,
        num_blocks,
        num_stated_blocks,
        settings.scheduler,
        cache,
        latency,
        profile,
        settings.hardware.tensor_parallel_size,
    )
