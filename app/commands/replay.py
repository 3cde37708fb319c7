"""`inference-sim replay`."""

import gc
from contextlib import ExitStack
from pathlib import Path
from random import Random

from app.commands.common import configure, read_command_line
from app.errors import UsageError
from app.files import atomic_write
from app.models import number_adapters
from app.settings.dialects import engine_spec
from engine.duration import SECOND
from replay.runner import Replay, Totals
from replay.steps_file import StepWriter
from replay.trace import TraceError, read_trace
from tokenization.base import TokenizerLoadError
from tokenization.loader import load_model_config

USAGE = """
Run a trace through one simulated worker, in virtual time.

usage: inference-sim replay TRACE [flags]

TRACE has one JSON object per line: id, timestamp (ms), prompt_token_ids and output_token_ids,
and optionally priority, lora, cache_salt and cancel_at (ms).
"""
SECTIONS = ("replay", "model", "scheduler", "cache", "latency")


def run(arguments: list[str]) -> None:
    line = read_command_line(arguments, USAGE, SECTIONS)
    if len(line.positionals) != 1:
        raise UsageError("replay takes one trace file; see 'inference-sim replay --help'")
    settings = configure(line, "vllm", SECTIONS)
    gc.enable()
    model, steps_out = settings.model, settings.replay.steps_out
    if steps_out and steps_out.resolve() == Path(line.positionals[0]).resolve():
        raise UsageError("--steps-out would replace the trace")
    try:
        requests = read_trace(Path(line.positionals[0]))
        needs_config = model.model and not model.max_model_len
        model_max_len = load_model_config(model.model, settings.tokenizer).max_model_len() if needs_config else None
    except (TraceError, TokenizerLoadError) as error:
        raise UsageError(str(error)) from None
    spec = engine_spec(settings, model_max_len)
    engine = spec.create_engine(Random(model.seed), emit_events=steps_out is not None)
    with ExitStack() as outputs:
        on_step = StepWriter(outputs.enter_context(atomic_write(steps_out)), engine) if steps_out else None
        totals = Replay(engine, spec.create_hasher(), number_adapters(model.lora_modules), on_step).run(requests)
    print(_table(totals))


def _table(totals: Totals) -> str:
    rows = {
        "Completed requests": f"{totals.completed:,}",
        "Cancelled requests": f"{totals.cancelled:,}",
        "Rejected requests": f"{totals.rejected:,}",
        "Prompt tokens": f"{totals.prompt_tokens:,}",
        "Output tokens": f"{totals.output_tokens:,}",
        "Prefix cache hit rate": f"{totals.cached_tokens / max(totals.prompt_tokens, 1):.1%}",
        "Forward passes": f"{totals.steps:,}",
        "Preemptions": f"{totals.preemptions:,}",
        "Simulated time": f"{totals.duration / SECOND:,.3f} s",
    }
    return "\n".join(f"{name:<24}{value:>16}" for name, value in rows.items())
