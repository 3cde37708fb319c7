"""`inference-sim replay`."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random

import orjson

from app.commands.common import configure, read_command_line, tune_runtime
from app.errors import UsageError
from app.files import atomic_write
from app.models import number_adapters
from app.settings.dialects import engine_spec
from app.settings.sections import Settings
from engine.factory import EngineSpec
from engine.settings import LatencySettings
from replay.report import as_table, summarize
from replay.routers import create_router
from replay.rows import TraceError
from replay.runner import Replay
from replay.steps_file import StepWriter
from replay.trace import read_trace
from tokenization.base import TokenizerLoadError
from tokenization.loader import load_model_config

USAGE = """
Run a trace through simulated workers, in virtual time.

usage: inference-sim replay TRACE [flags]

TRACE has one JSON object per request: timestamp (ms), and either Mooncake's input_length, output_length and hash_ids,
or prompt_token_ids and output_token_ids. With no latency setting, the polynomial calculator applies.
"""
SECTIONS = ("replay", "model", "scheduler", "cache", "latency")


def run(arguments: list[str]) -> None:
    line = read_command_line(arguments, USAGE, SECTIONS)
    if len(line.positionals) != 1:
        raise UsageError("replay takes one trace file; see 'inference-sim replay --help'")
    settings, trace, started = configure(line, "vllm", SECTIONS), Path(line.positionals[0]), time.monotonic()
    options, seed = settings.replay, settings.model.seed
    paths = [options.steps_out, options.report_json, options.report_jsonl]
    named = [path.resolve() for path in (trace, *paths) if path]
    if len(set(named)) < len(named):
        raise UsageError("the trace and each output need a file of their own")
    if options.steps_out and options.num_workers > 1:
        raise UsageError("--steps-out is for one worker")
    try:
        sessions = read_trace(trace, options.trace_block_size, needs_timestamps=not options.replay_concurrency)
        spec = _engine_spec(settings)
    except (TraceError, TokenizerLoadError) as error:
        raise UsageError(str(error)) from None

    router = create_router(options.router_mode, options.num_workers, spec.cache.block_size, Random(seed))
    emit_events = router.needs_events or options.steps_out is not None
    engines = [
        spec.create_engine(Random(None if seed is None else f"{seed}/{index}"), emit_events=emit_events)
        for index in range(options.num_workers)
    ]
    tune_runtime()
    with ExitStack() as outputs:
        steps, whole, by_request = (path and outputs.enter_context(atomic_write(path)) for path in paths)
        on_step = StepWriter(steps, engines[0]) if steps else None
        adapters = number_adapters(settings.model.lora_modules)
        results = Replay(options, engines, router, spec.create_hasher(), adapters, on_step).run(sessions)
        report = summarize(results, time.monotonic() - started)
        if whole:
            whole.write(orjson.dumps(report, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        if by_request:
            for record in sorted(results.requests, key=lambda record: record.arrival_ms):
                by_request.write(orjson.dumps(record._asdict(), option=orjson.OPT_APPEND_NEWLINE))
    print(as_table(report))


def _engine_spec(settings: Settings) -> EngineSpec:
    model = settings.model
    needs_config = model.model and not model.max_model_len
    spec = engine_spec(
        settings, load_model_config(model.model, settings.tokenizer).max_model_len() if needs_config else None
    )
    if not settings.latency.model_fields_set:
        spec = replace(spec, latency=LatencySettings(latency_calculator="polynomial"))
    if not settings.replay.steps_out:  # no hash is shown, and every algorithm finds the same hits, so take the fastest
        spec = replace(spec, cache=spec.cache.model_copy(update={"prefix_caching_hash_algo": "xxh64"}))
    return spec
